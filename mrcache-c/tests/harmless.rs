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
fn every_callback_may_make_every_call() {
    run_both_ways(&build_optimised(&source("callbacks"), &[]));
}

#[test]
fn callbacks_close_no_cycle_of_waits() {
    run_both_ways(&build(&source("cycles"), &[]));
}

#[test]
fn a_fork_leaves_the_child_its_locks_and_its_memory() {
    run_both_ways(&build(&source("forks"), &[]));
}

#[test]
fn no_request_waits_for_a_fork_or_for_the_dynamic_loader() {
    run_both_ways(&build(&source("locks"), &["-ldl"]));
}

#[test]
fn no_deregistration_begins_after_the_registrars_exit_handler() {
    run_both_ways(&build(&source("exits"), &[]));
}

#[test]
fn no_cache_hangs_on_the_lock_of_anothers_registrar() {
    run_both_ways(&build(&source("layers"), &[]));
}

#[test]
fn every_call_fits_a_small_stack() {
    // The loader's lazy binding saves every register on the stack, and that is the program's choice.
    run_both_ways(&build_optimised(&source("stacks"), &["-Wl,-z,now", "-ldl"]));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_jump_out_of_a_memory_call_leaves_the_cache_fresh_and_able_to_close() {
    if mrcache_ctest::has_pins() {
        run_both_ways(&build_optimised(&source("jumps"), &["-mno-red-zone"]));
    }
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
    run_both_ways(&build_optimised(&source("sanitized"), &["-fsanitize=thread", "-rdynamic"]));
}
