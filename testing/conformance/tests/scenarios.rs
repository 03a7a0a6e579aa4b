//! Every scenario under every monitor set, with io_uring's pins and libc's allocator.
//! `cargo xtask matrix` adds UCX and the other allocators and registrars.

use conformance::{ALLOCATORS, Cell, Outcome, coverage_table, run_cells};
use std::collections::BTreeSet;
use std::path::Path;

const PROGRAM: &str = env!("CARGO_BIN_EXE_conformance");

#[test]
fn each_scenario_ends_as_the_coverage_table_says() {
    let cells = Cell::all()
        .filter(|cell| cell.backend.name == "uring" && *cell.allocator == ALLOCATORS[0])
        .filter(|cell| !cell.set.needs_ucx());
    let (mut surprises, mut skips) = (String::new(), BTreeSet::new());
    run_cells(Path::new(PROGRAM), cells, |_, finding| match finding.outcome {
        Outcome::Skipped => _ = skips.insert(finding.detail),
        Outcome::Eluded if finding.cell.expected() == Outcome::Stale => {}
        outcome if outcome == finding.cell.expected() => {}
        _ => surprises += &format!("{finding}\n"),
    });
    assert!(surprises.is_empty(), "cell, expected, found:\n{surprises}");
    skips.iter().for_each(|why| testkit::skip(why));
}

#[test]
fn the_docs_have_the_coverage_table() {
    let docs = std::fs::read_to_string(testkit::workspace_root().join("docs/coverage.md")).unwrap();
    assert!(docs.contains(&coverage_table()), "run `cargo xtask matrix --write`");
}
