//! A bar chart of the ratios to UCX.

use super::job::Results;
use super::report::ratio;
use super::workloads::SECTIONS;

const ROW_HEIGHT: usize = 24;
/// Where a ratio of 1 is, and how far each doubling goes.
const EVEN: f64 = 640.0;
const DOUBLING: f64 = 48.0;

/// The scale is logarithmic, so a loss points left by as much as a win points right.
pub fn draw(results: &Results) -> String {
    let mut bars = Vec::new();
    for section in SECTIONS {
        let Some(&(heading, top, bottom)) = section.ratios.first() else { continue };
        let suffix = match heading {
            "unlocked / C" => " (against the unlocked table)",
            "UCX / C" => "",
            "UCX / memhooks+uffd" => " (memhooks+uffd)",
            _ => continue,
        };
        for row in section.rows {
            bars.extend(
                ratio(results, section, row, top, bottom).map(|ratio| (row.label, suffix, ratio)),
            );
        }
    }
    let height = (bars.len() + 2) * ROW_HEIGHT;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='1020' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-weight='bold'>Times as fast as UCX, through the C interface (logarithmic)</text>\n"
    );
    for (index, (label, suffix, ratio)) in bars.into_iter().enumerate() {
        let (y, reach) = ((index + 2) * ROW_HEIGHT, ratio.log2().clamp(-3.5, 6.5) * DOUBLING);
        let colour = if ratio < 1.0 { "#c8553d" } else { "#2a7f62" };
        svg += &format!(
            "<text x='10' y='{y}'>{label}{suffix}</text>\
             <rect x='{:.0}' y='{}' width='{:.0}' height='16' fill='{colour}'/>\
             <text x='{:.0}' y='{y}'>{ratio:.2}</text>\n",
            EVEN + reach.min(0.0),
            y - 13,
            reach.abs(),
            EVEN + reach.max(0.0) + 6.0,
        );
    }
    svg + &format!("<path d='M{EVEN} 30V{}' stroke='black'/>\n</svg>\n", height - ROW_HEIGHT / 2)
}
