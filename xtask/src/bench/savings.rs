//! A bar chart of the time that new buffers take.

use super::job::Results;
use super::misses::{FIRST, NEW_BUFFERS};
use super::report::figures;

const BAR_HEIGHT: usize = 20;
/// Where the bars start, and how long the longer one of each pair is.
const LEFT: usize = 190;
const LONGEST: f64 = 440.0;

/// Each pair of bars has a linear scale of its own.
pub fn draw(results: &Results) -> String {
    let groups = [
        (
            "Registering a buffer that has not been written",
            &FIRST,
            "first: untouched, ",
            2,
            "mrcache",
        ),
        (
            "Allocating, filling, registering and freeing one",
            &NEW_BUFFERS,
            "new buffer: ",
            3,
            "our allocator",
        ),
    ];
    let (mut body, mut y) = (String::new(), 4);
    for (title, section, prefix, column, name) in groups {
        y += BAR_HEIGHT;
        body += &format!("<text x='10' y='{y}' font-weight='bold'>{title}</text>\n");
        for row in section.rows {
            let times = figures(results, section, row);
            let (Some(size), Some(ucx), Some(ours)) =
                (row.label.strip_prefix(prefix), times[1], times[column])
            else {
                continue;
            };
            y += BAR_HEIGHT / 2;
            body += &format!("<text x='10' y='{}'>{size}</text>", y + 3 * BAR_HEIGHT / 2 - 2);
            let gain = format!(", {:.1} times as fast", ucx / ours);
            for (who, time, colour, note) in
                [("UCX", ucx, "#9a9a9a", ""), (name, ours, "#2a7f62", gain.as_str())]
            {
                y += BAR_HEIGHT;
                let length = LONGEST * time / ucx.max(ours);
                body += &format!(
                    "<text x='{}' y='{y}' text-anchor='end'>{who}</text>\
                     <rect x='{LEFT}' y='{}' width='{length:.0}' height='16' fill='{colour}'/>\
                     <text x='{:.0}' y='{y}'>{}{note}</text>\n",
                    LEFT - 8,
                    y - 13,
                    LEFT as f64 + length + 6.0,
                    shown(time),
                );
            }
        }
        y += BAR_HEIGHT;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='840' height='{y}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

fn shown(microseconds: f64) -> String {
    match microseconds {
        ..1e3 => format!("{microseconds:.0} µs"),
        ..1e5 => format!("{:.1} ms", microseconds / 1e3),
        _ => format!("{:.0} ms", microseconds / 1e3),
    }
}
