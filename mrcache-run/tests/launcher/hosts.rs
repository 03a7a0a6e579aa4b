//! A job that runs without the launcher runs with it, and is protected, whatever it runs under.

use crate::rig::{Mpi, assert_has, compiled, has, launcher, reporting, run_job, tool, ucx_user};
use std::process::Command;
use testkit::{run, scratch_dir};

const PYTHON: &str = "/usr/bin/python3";
const UCX: &str = "/usr/include/ucs/memory/rcache.h";

fn late_library() -> (&'static str, std::path::PathBuf) {
    ("BUFFER_LIBRARY", compiled("buffer", &["-shared", "-fPIC"]))
}

#[track_caller]
fn assert_protected(command: &mut Command) {
    let printed = run(command.envs([late_library()]));
    assert_has(&printed, "fresh: 1");
    assert_has(&printed, "] UCX: fed (test); registrations: 3,");
}

/// A sanitizer changes pages past libc, where no hook hears it. So UCX may keep nothing.
#[test]
fn under_the_sanitizers() {
    let assert_safe = |command: &mut Command| {
        let printed = run(command.arg("free"));
        assert_has(&printed, "made: 60\n");
        assert_has(&printed, "] UCX: off (test); registrations: 60,");
        assert_has(&printed, "Sanitizer is running");
    };
    if has(&[UCX]) {
        let address = ucx_user(&["-fsanitize=address"]);
        assert_safe(reporting().arg(&address));
        assert_safe(reporting().args(["env", "ASAN_OPTIONS=verbosity=0"]).arg(address));
        // ThreadSanitizer cannot cope with every layout of the address space.
        assert_safe(reporting().args(["setarch", "-R"]).arg(ucx_user(&["-fsanitize=thread"])));
    }
}

#[test]
fn under_heaptrack() {
    if has(&[UCX, "/usr/bin/heaptrack"]) {
        let profile = scratch_dir("launcher-heaptrack").join("profile");
        assert_protected(reporting().args(["heaptrack", "-o"]).arg(profile).arg(ucx_user(&[])));
    }
}

#[test]
fn ucx_keeps_its_hooks_for_whoever_wants_other_events() {
    if has(&[UCX]) {
        assert_has(&run(reporting().arg(ucx_user(&[])).arg("listen")), "heard: 1 1");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn ucx_hears_a_system_call_in_a_case_of_a_switch() {
    if has(&[UCX]) {
        assert_has(&run(reporting().arg(ucx_user(&["-DSWITCH"])).arg("switch")), "made: 1, then 2");
    }
}

#[test]
fn a_peer_that_is_bound_deeply_is_fed() {
    let deeply = |script: &str| {
        let mut command = reporting();
        let load = "import os, sys; from ctypes import *; it = CDLL(sys.argv[1], os.RTLD_DEEPBIND)";
        command.args([PYTHON, "-c", &format!("{load}; {script}")]);
        command
    };
    if has(&[PYTHON, UCX]) {
        for binding in ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt"] {
            let plug_in = compiled("ucx_cache", &["-shared", "-fPIC", "-lucs", "-lucm", binding]);
            assert_protected(deeply("print('fresh:', it.is_fresh())").arg(plug_in));
        }
        let mut fabric =
            deeply("it.fi_getinfo(1 << 16 | 13, None, None, c_uint64(0), None, byref(c_void_p()))");
        assert_has(
            &run(fabric.arg("libfabric.so.1").env("FI_PROVIDER", "tcp")),
            "] libfabric: ready",
        );
    }
}

#[test]
fn under_julias_ccall() {
    let julia = tool("julia/bin/julia");
    if has(&[&julia, &UCX.into()]) && Mpi::Open41.is_here() {
        let script = |script: String| {
            let mut command = Command::new(launcher());
            command.arg(&julia).args(["--startup-file=no", "-e", &script]);
            // Julia stops its threads with `SIGSEGV`, which UCX would take for a crash. MPI.jl sets this too.
            command
                .env("UCX_ERROR_SIGNALS", "SIGILL,SIGBUS,SIGFPE")
                .env("MRCACHE_REPORT", "stderr")
                .env("JULIA_DEPOT_PATH", scratch_dir("launcher-julia"));
            command
        };
        let plug_in = compiled("ucx_cache", &["-shared", "-fPIC", "-lucs", "-lucm"]);
        assert_protected(&mut script(format!(
            r#"println("fresh: ", ccall((:is_fresh, {plug_in:?}), Cint, ()))"#
        )));

        let mpi = "/usr/lib/x86_64-linux-gnu/libmpi.so.40";
        let mut job = script(format!(
            "ccall((:MPI_Init, {mpi:?}), Cint, (Ptr{{Cvoid}}, Ptr{{Cvoid}}), C_NULL, C_NULL)
             ccall((:MPI_Finalize, {mpi:?}), Cint, ())"
        ));
        job.envs(crate::rig::SINGLETON);
        assert_has(&run_job(&mut job), "] Open MPI 4.1.4: ready (grdma)");
    }
}
