//! The C interface, from C.

use mrcache_ctest::{build, run_cases};

#[test]
fn each_function_does_its_job() {
    run_cases(&build("mrcache-c/tests/c/caching.c", &[]));
}
