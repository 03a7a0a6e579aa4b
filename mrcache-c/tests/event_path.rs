//! The event path never enters C's allocator, however the library is linked.

use mrcache_ctest::{build, compile, prefix, run_cases, shared_library};

const SOURCE: &str = "mrcache-c/tests/c/event_path.c";

#[test]
fn in_the_shared_library() {
    run_cases(&build(SOURCE, &[]));
}

#[test]
fn in_the_shared_library_loaded_at_run_time() {
    run_cases(&compile(SOURCE, &[&format!("-DLIBRARY={:?}", shared_library()), "-ldl"]));
}

#[test]
fn in_the_static_library() {
    let archive = prefix().join("lib/libmrcache.a");
    run_cases(&compile(SOURCE, &[archive.to_str().unwrap(), "-ldl", "-lm"]));
}
