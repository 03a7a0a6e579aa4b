//! Windows from C, under Open MPI.

use mrcache_ctest::{build, shared_library};
use std::process::Command;
use testkit::{run, workspace_root};

#[test]
fn windows_work_on_2_and_4_ranks() {
    let flags = Command::new("mpicc").arg("--showme").output();
    let Some(flags) = flags.ok().filter(|flags| flags.status.success()) else {
        return testkit::skip("Open MPI is not installed");
    };
    let flags = String::from_utf8(flags.stdout).unwrap();
    let flags: Vec<_> = flags.split_whitespace().skip(1).collect();
    let program = build("mrcache-c/tests/c/windows.c", &flags);
    for ranks in [2, 4] {
        let mut mpirun = Command::new(workspace_root().join("mrcache-window/tests/mpirun"));
        let output = run(mpirun.args(["-n", &ranks.to_string()]).arg(&program));
        assert_eq!(output.matches("finished").count(), ranks, "{output}");
    }
}

#[test]
fn the_library_depends_on_no_mpi() {
    let symbols =
        run(Command::new("readelf").args(["-W", "-d", "--dyn-syms"]).arg(shared_library()));
    assert!(symbols.contains("mrcache_window_create") && symbols.contains("libc.so"));
    assert!(!symbols.contains("MPI_") && !symbols.contains("libmpi"));
}
