//! The library as a guest in programs that call back, fork, exit, jump, and run short of room.

use mrcache_ctest::{build, build_optimised, run_cases, run_cases_with};
use std::path::Path;

fn source(name: &str) -> String {
    format!("mrcache-c/tests/c/harmless/{name}.c")
}

/// Runs the cases by default, and with userfaultfd's thread beside the hooks.
fn run_both_ways(program: &Path) {
    run_cases(program);
    run_cases_with(program, &[("MRCACHE_MONITORS", "memhooks+uffd")]);
}

#[test]
fn a_process_ends_with_its_last_thread() {
    run_both_ways(&build(&source("last_thread"), &[]));
}

#[test]
fn an_open_cache_takes_little_address_space() {
    run_both_ways(&build(&source("address_space"), &[]));
}

#[test]
fn subscribers_hang_neither_a_fork_nor_the_log() {
    run_cases(&build(&source("subscribers"), &[]));
}

#[test]
fn thread_sanitizer_reports_only_real_races() {
    run_cases(&build_optimised(&source("sanitized"), &["-fsanitize=thread", "-rdynamic"]));
}
