//! The figures as Markdown tables.

use super::job::Results;
use super::section::{Base, Row, Section};
use std::fs;

/// The row's figure in each column.
pub fn figures(results: &Results, section: &Section, row: &Row) -> Vec<Option<f64>> {
    section.jobs(row).map(|job| results.get(job?, row.figure)).collect()
}

/// One column of the row divided by another.
pub fn ratio(
    results: &Results,
    section: &Section,
    row: &Row,
    top: usize,
    bottom: usize,
) -> Option<f64> {
    let base = match row.base {
        Base::Subtracted(figure) => results.get(section.jobs(row).next()??, figure)?,
        _ => 0.0,
    };
    let figures = figures(results, section, row);
    Some((figures[top]? - base) / Some(figures[bottom]? - base).filter(|added| *added > 0.0)?)
}

pub fn write(
    results: &Results,
    sections: &[Section],
    rounds: u32,
    ucx_version: Option<&str>,
) -> String {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = read("/proc/sys/kernel/osrelease");
    let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
    let huge_pages = huge_pages.split(['[', ']']).nth(1).unwrap_or("never");
    let mut text = format!(
        "Best of {rounds} rounds on {} CPUs ({}), Linux {}, UCX {}. Transparent huge pages are `{huge_pages}`.\n",
        std::thread::available_parallelism().map_or(0, usize::from),
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        kernel.split(['-', '\n']).next().unwrap_or_default(),
        ucx_version.unwrap_or("not found"),
    );
    if sections.iter().flat_map(|it| it.rows).any(|row| matches!(row.base, Base::Subtracted(_))) {
        text += "Where a row is marked *, its ratios compare what each cache adds to the bare figure.\n";
    }
    for section in sections {
        let headings = section
            .columns
            .iter()
            .map(|column| column.0)
            .chain(section.ratios.iter().map(|ratio| ratio.0));
        let mut lines = vec![["workload"].into_iter().chain(headings).map(String::from).collect()];
        lines.extend(section.rows.iter().filter_map(|row| cells(results, section, row)));
        if lines.len() > 1 {
            text += &format!("\n### {}\n\n{}", section.title, table(&lines));
        }
    }
    text + "\n"
}

fn cells(results: &Results, section: &Section, row: &Row) -> Option<Vec<String>> {
    let figures = Some(figures(results, section, row))
        .filter(|figures| figures.iter().any(Option::is_some))?;
    let mark = if matches!(row.base, Base::Subtracted(_)) { " *" } else { "" };
    let figures = figures.into_iter().map(|figure| {
        figure.map(|figure| {
            format!("{figure:.*}", usize::from(figure < 100.0 && !section.ratios.is_empty()))
        })
    });
    let ratios =
        section.ratios.iter().map(|&(_, top, bottom)| ratio(results, section, row, top, bottom));
    let cells = figures.chain(ratios.map(|ratio| ratio.map(|ratio| format!("{ratio:.2}"))));
    Some(
        [format!("{}{mark}", row.label)]
            .into_iter()
            .chain(cells.map(Option::unwrap_or_default))
            .collect(),
    )
}

/// Padded, so that it also reads well in a terminal.
fn table(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let pad = |(column, cell): (usize, &String)| match column {
        0 => format!("| {cell:<0$} ", width(0)),
        _ => format!("| {cell:>0$} ", width(column)),
    };
    let rule = |column: usize| {
        format!("|{}{}", "-".repeat(width(column) + 1), if column == 0 { '-' } else { ':' })
    };
    let mut text: Vec<String> =
        lines.iter().map(|line| line.iter().enumerate().map(pad).collect()).collect();
    text.insert(1, (0..lines[0].len()).map(rule).collect());
    text.join("|\n") + "|\n"
}
