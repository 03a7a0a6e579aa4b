//! The plug-in, without RDMA.

use crate::rig::{
    Mpi, SINGLETON, assert_every_way_is_right, assert_has, compiled, has, launcher, run_job,
};
use std::process::Command;

/// A case of `c/transport.c`, as a job of one rank.
fn transport(case: &str, is_launched: bool) -> Command {
    let program = Mpi::Open41.compiled("transport", &["-lopen-pal"]);
    let mut command = Command::new("env");
    command.args(is_launched.then(launcher)).arg(program).arg(case).env("MRCACHE_REPORT", "stderr");
    command.envs(SINGLETON);
    command
}

#[test]
fn a_transport_gets_what_it_expects_of_grdma() {
    if Mpi::Open41.is_here() {
        let report = run_job(&mut transport("hits", true));
        assert_has(&report, "] Open MPI 4.1.");
        assert_has(&report, ": replaced (grdma); caches made by its transports: 1\n");
        assert_has(&report, "] hits: 5, misses: 3,");
        for case in ["flags", "full", "threads"] {
            run_job(&mut transport(case, true));
        }
    }
}

#[test]
fn freeing_part_of_a_held_registration_does_not_end_the_job() {
    if Mpi::Open41.is_here() {
        run_job(transport("freed_tail", true).env("MRCACHE_BACKGROUND", "on"));
        run_job(&mut transport("freed_head", true));
        let mut stock = Command::new("sh");
        let plain = transport("freed_head", false);
        stock.args(["-c", "! \"$@\"", "sh"]).args(plain.get_args());
        let printed = run_job(stock.envs(plain.get_envs().map(|it| (it.0, it.1.unwrap()))));
        assert_has(&printed, "Attempt to free memory that is still in use");
    }
}

#[test]
fn a_change_that_open_mpi_cannot_hear_reaches_both_our_cache_and_one_of_ucx_under_it() {
    if Mpi::Open41.is_here() && has(&["/usr/include/ucs/memory/rcache.h"]) {
        let plug_in = compiled("ucx_cache", &["-shared", "-fPIC", "-lucs", "-lucm"]);
        run_job(transport("on_ucx", true).env("UCX_PLUG_IN", plug_in));
    }
}

#[test]
fn open_mpi_patches_libc_before_a_transport_can_have_started_threads() {
    if Mpi::Open41.is_here() {
        for (case, is_launched, leave_pinned, expected) in [
            ("freed_tail", false, "-1", "no"),
            ("freed_tail", true, "-1", "yes"),
            ("unpinned", true, "0", "no"),
        ] {
            let mut job = transport(case, is_launched);
            // The components for UCX would have it patched as they open.
            job.env("OMPI_MCA_osc", "sm").env("OMPI_MCA_mpi_leave_pinned", leave_pinned);
            assert_has(&run_job(&mut job), &format!("patched before the first cache: {expected}"));
        }
    }
}

#[test]
fn the_users_settings_hold() {
    if Mpi::Open41.is_here() {
        let report = run_job(transport("unpinned", true).env("OMPI_MCA_mpi_leave_pinned", "0"));
        assert_has(&report, "] advice: unset mpi_leave_pinned");
        // This monitor cannot start in a process without UCX.
        let report = run_job(transport("uncached", true).env("MRCACHE_MONITORS", "ucx"));
        assert_has(&report, "] settings: off; nothing is cached: monitor `ucx`");
    }
}

#[test]
fn one_build_serves_both_versions() {
    // Over UDP this transport pins nothing, but it makes a cache and fills in its registrations.
    let flags = "--mca pml ob1 --mca btl ofi,tcp,self --mca osc rdma \
                 --mca opal_common_ofi_provider_include udp;ofi_rxd";
    for (mpi, name) in [(Mpi::Open41, "] Open MPI 4.1."), (Mpi::Open50, "] Open MPI 5.0.")] {
        if mpi.is_here() {
            let mut job = mpi.job(flags, true);
            let printed =
                run_job(job.args(mpi.check()).arg("--put").env("FI_PROVIDER", "udp;ofi_rxd"));
            assert_every_way_is_right(&printed);
            assert_has(&printed, name);
            assert_has(&printed, "replaced (grdma); caches made by its transports: 1");
            assert_has(&printed, "] libfabric: ready");
        }
    }
}

#[test]
fn it_is_found_under_mpi4py() {
    if Mpi::Open41.is_here() && has(&["/usr/lib/python3/dist-packages/mpi4py"]) {
        let mut job = Mpi::Open41.job("--mca pml ob1 --mca btl vader,self", true);
        let script = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2";
        let printed = run_job(job.args(["/usr/bin/python3", "-c", script]));
        assert_eq!(printed.matches(" (grdma); ").count(), 2, "{printed}");
    }
}

/// This runs on a stand-in, as no such version is packaged.
#[test]
fn it_stands_aside_in_a_version_that_it_does_not_know() {
    let library = compiled("later_open_mpi", &["-DLIBRARY", "-shared", "-fPIC"]);
    let program = compiled("later_open_mpi", &[library.to_str().unwrap()]);
    let report = testkit::run(crate::rig::reporting().arg(program));
    assert_has(
        &report,
        "] Open MPI 6.0.1: not fed (grdma); the plug-in stands aside: it does not know this version",
    );
}
