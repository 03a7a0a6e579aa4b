//! Caches on a protection domain, from C.
//!
//! The guest is too slow to build the library: install it first, and name it in `TESTKIT_PREFIX`.

use mrcache_ctest::{build, run_cases};
use std::process::Command;

#[test]
#[ignore = "needs an RDMA device"]
fn each_verbs_function_does_its_job() {
    run_cases(&build("mrcache-c/tests/c/verbs.c", &["-libverbs"]));
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_example_sends_new_bytes_after_a_free() {
    let output = testkit::run(&mut Command::new(build("examples/c/verbs_send.c", &["-libverbs"])));
    assert_eq!(output, "6 messages arrived intact: 2 registrations, 4 hits\n");
}
