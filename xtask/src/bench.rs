//! `cargo xtask bench`: builds the contenders, runs them in turn, and reports.

mod calls;
mod chart;
mod contenders;
mod job;
mod launcher;
mod misses;
mod report;
mod savings;
mod section;
mod workloads;

use crate::shell::root;
use anyhow::{Context, Result, bail};
use contenders::Contenders;
use job::Results;
use section::{Row, Section};
use std::fs;
use std::path::PathBuf;

pub const USAGE: &str = "usage: cargo xtask bench [--ucx PREFIX] [--rounds N] [--write] [WORD...]
  WORD     run only the rows whose label has one of these
  --write  put the figures and the charts in docs/performance.md; the words must choose whole
           parts of it: all rows for misses, all for the launcher, or all the others";

/// A part of docs/performance.md, which is measured and written as a whole.
struct Part {
    /// The page has it between `<!-- NAME: written by the benchmark -->` and `<!-- end of NAME -->`.
    name: &'static str,
    sections: &'static [Section],
    chart: Option<Chart>,
}

/// Its file, and what draws it.
type Chart = (&'static str, fn(&Results) -> String);

const PARTS: [Part; 3] = [
    Part {
        name: "misses",
        sections: misses::SECTIONS,
        chart: Some(("performance.svg", savings::draw)),
    },
    Part { name: "figures", sections: workloads::SECTIONS, chart: Some(("hits.svg", chart::draw)) },
    Part { name: "launcher", sections: &[launcher::LAUNCHER], chart: None },
];

impl Part {
    fn rows(&self) -> impl Iterator<Item = &Row> {
        self.sections.iter().flat_map(|section| section.rows)
    }

    fn write(&self, report: &str, results: &Results) -> Result<()> {
        let (docs, name) = (root().join("docs"), self.name);
        let start = format!("<!-- {name}: written by the benchmark -->\n");
        let (end, text) =
            (format!("<!-- end of {name} -->"), fs::read_to_string(docs.join("performance.md"))?);
        let ((before, _), (_, after)) = (text.split_once(&start).zip(text.split_once(&end)))
            .context("docs/performance.md has lost its markers")?;
        fs::write(docs.join("performance.md"), [before, &start, report, &end, after].concat())?;
        Ok(self.chart.map_or(Ok(()), |(file, draw)| fs::write(docs.join(file), draw(results)))?)
    }
}

pub fn run(args: &[String]) -> Result<()> {
    let (mut ucx, mut rounds, mut write, mut words) = (None, 7, false, Vec::new());
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--ucx" => ucx = Some(PathBuf::from(args.next().context(USAGE)?)),
            "--rounds" => {
                rounds = args
                    .next()
                    .and_then(|text| text.parse().ok())
                    .filter(|n| *n > 0)
                    .context(USAGE)?
            }
            "--write" => write = true,
            _ if arg.starts_with('-') => bail!("unknown argument `{arg}`\n{USAGE}"),
            word => words.push(word),
        }
    }
    let is_wanted =
        |row: &&Row| words.is_empty() || words.iter().any(|word| row.label.contains(word));
    let mut results = Results::default();
    for section in PARTS.iter().flat_map(|part| part.sections) {
        for job in section.rows.iter().filter(is_wanted).flat_map(|row| section.jobs(row)).flatten()
        {
            if results.0.iter().all(|(other, _)| *other != job) {
                results.0.push((job, Vec::new()));
            }
        }
    }
    let parts = || PARTS.iter().filter(|part| part.rows().any(|row| is_wanted(&row)));
    if results.0.is_empty() || write && !parts().flat_map(Part::rows).all(|row| is_wanted(&row)) {
        bail!("the words must match some rows, and `--write` needs whole parts\n{USAGE}");
    }

    let contenders = Contenders::build(ucx, results.0.iter().map(|(job, _)| job.who))?;
    if write && contenders.ucx_version.is_none() {
        bail!("the docs' figures need UCX");
    }
    // Rounds are outermost, so that a slow minute is slow for everybody.
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (job, lowest) in &mut results.0 {
            let figures = contenders.run(job)?;
            lowest.resize(figures.len(), f64::MAX);
            lowest
                .iter_mut()
                .zip(figures)
                .for_each(|(lowest, figure)| *lowest = lowest.min(figure));
        }
    }
    for part in parts() {
        let report =
            report::write(&results, part.sections, rounds, contenders.ucx_version.as_deref());
        print!("{report}");
        if write {
            part.write(&report, &results)?;
        }
    }
    Ok(())
}
