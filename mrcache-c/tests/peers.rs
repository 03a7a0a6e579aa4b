//! Finding and feeding the peers, from C. What feeding gains is tested in `mrcache-peers`.

use mrcache_ctest::{build, run_cases};
use std::process::Command;

#[test]
fn patchers_are_named_and_peers_are_fed() {
    let installed = Command::new("pkg-config").args(["--exists", "ucx-ucs", "libfabric"]).status();
    if !cfg!(target_arch = "x86_64") || !installed.is_ok_and(|status| status.success()) {
        return testkit::skip("it needs UCX and libfabric, with their headers, on x86-64");
    }
    run_cases(&build("mrcache-c/tests/c/peers.c", &["-ldl"]));
}
