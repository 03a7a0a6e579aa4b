//! `cargo xtask bench`: builds the contenders, runs them in turn, and reports.

mod calls;
mod chart;
mod contenders;
mod report;
mod workloads;

use crate::shell::root;
use anyhow::{Context, Result, bail};
use contenders::{Contenders, Who};
use std::fs;
use std::path::PathBuf;
use workloads::{Row, SECTIONS};

pub const USAGE: &str = "usage: cargo xtask bench [--ucx PREFIX] [--rounds N] [--write | WORD...]
  WORD     run only the rows whose label has one of these
  --write  put the figures and the chart in docs/performance.md";
const MARKERS: [&str; 2] =
    ["<!-- figures: written by the benchmark -->\n", "<!-- end of figures -->"];

/// One start of the worker. Several rows may read their figures from it.
#[derive(Clone, Copy, PartialEq)]
pub struct Job {
    who: Who,
    options: &'static str,
    workload: &'static str,
    size: usize,
    jemalloc: bool,
}

/// The lowest of each figure over the rounds.
#[derive(Default)]
pub struct Results(Vec<(Job, Vec<f64>)>);

impl Results {
    fn get(&self, job: Job, figure: usize) -> Option<f64> {
        self.0.iter().find(|(other, _)| *other == job)?.1.get(figure).copied()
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
    for section in SECTIONS {
        for job in section.rows.iter().filter(is_wanted).flat_map(|row| section.jobs(row)).flatten()
        {
            if results.0.iter().all(|(other, _)| *other != job) {
                results.0.push((job, Vec::new()));
            }
        }
    }
    if results.0.is_empty() || write && !words.is_empty() {
        bail!("the words must match some rows, and `--write` needs all of them\n{USAGE}");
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
    let report = report::write(&results, rounds, contenders.ucx_version.as_deref());
    print!("{report}");
    if write {
        let page = root().join("docs/performance.md");
        let text = fs::read_to_string(&page)?;
        let parts = text.split_once(MARKERS[0]).zip(text.split_once(MARKERS[1]));
        let ((before, _), (_, after)) =
            parts.context("docs/performance.md has lost its markers")?;
        fs::write(page, [before, MARKERS[0], &report, MARKERS[1], after].concat())?;
        fs::write(root().join("docs/performance.svg"), chart::draw(&results))?;
    }
    Ok(())
}
