//! The registered allocator, from C.

use mrcache_ctest::{build, run_cases};

#[test]
fn buffers_are_registered_bounded_and_given_back() {
    run_cases(&build("mrcache-c/tests/c/allocator.c", &[]));
}
