//! UCX and libfabric are fed however the program comes by them, and neither is loaded for it.

use crate::rig::{
    Mpi, assert_every_way_is_right, assert_has, compiled, conda, has, reporting, run_job, tool,
};
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use testkit::{run, scratch_dir};

const PYTHON: &str = "/usr/bin/python3";
const SYSTEM: &str = "/usr/lib/x86_64-linux-gnu";

/// Both versions of a library of the peers'.
fn both(name: &str) -> [PathBuf; 2] {
    [[SYSTEM, name].iter().collect(), conda("lib").join(name)]
}

/// Runs a script under the launcher. ctypes loads each library privately, and finds its functions
/// with `dlsym`. The output ends with the script's mappings and the report.
fn python(script: &str, libraries: &[PathBuf]) -> Command {
    let script = format!(
        "import sys\nfrom ctypes import *\nlibraries = [CDLL(path) for path in sys.argv[1:]]\n\
         {script}\nprint(open('/proc/self/maps').read(), flush=True)"
    );
    let mut command = reporting();
    command.args([PYTHON, "-c", &script]).args(libraries);
    command.env("UCX_TLS", "self").env("FI_PROVIDER", "tcp");
    command
}

const GET_INFO: &str = "for it in libraries: \
    assert it.fi_getinfo(1 << 16 | 13, None, None, c_uint64(0), None, byref(c_void_p())) == 0";

#[test]
fn ucx_is_fed_when_python_makes_a_context() {
    let script = "parameters = (c_uint64 * 32)(1, 1)\n\
        assert libraries[0].ucp_init_version(1, 13, parameters, None, byref(c_void_p())) & 255 == 0";
    for ucp in both("libucp.so.0") {
        if has(&[&ucp, &PYTHON.into()]) {
            let printed = run(&mut python(script, std::slice::from_ref(&ucp)));
            assert_has(&printed, "] UCX: fed");
            assert_has(&printed, "] monitors: memhooks");
            let folder = ucp.parent().unwrap().to_str().unwrap();
            let is_foreign = |line: &str| line.contains("/libuc") && !line.contains(folder);
            assert!(
                !printed.contains("libfabric") && !printed.lines().any(is_foreign),
                "{printed}"
            );
        }
    }
}

#[test]
fn a_cache_of_ucx_in_a_private_plug_in_hears_what_its_own_hooks_miss() {
    if has(&[PYTHON, "/usr/include/ucs/memory/rcache.h"]) {
        let plug_in = compiled("ucx_cache", &["-shared", "-fPIC", "-lucs", "-lucm"]);
        let mut launched = python("print('fresh:', libraries[0].is_fresh())", &[plug_in]);
        let mut plain = Command::new(PYTHON);
        plain.args(launched.get_args().skip(1));
        let late = compiled("buffer", &["-shared", "-fPIC"]);
        assert_has(&run(plain.env("BUFFER_LIBRARY", &late)), "fresh: 0");
        assert_has(&run(launched.env("BUFFER_LIBRARY", &late)), "fresh: 1");
    }
}

#[test]
fn libfabric_takes_our_monitor_when_python_first_asks_it() {
    for fabric in both("libfabric.so.1") {
        if has(&[&fabric, &PYTHON.into()]) {
            assert_has(&run(&mut python(GET_INFO, &[fabric])), "] libfabric: ready");
        }
    }
}

#[test]
fn the_library_brings_in_none_of_which_the_program_may_have_its_own() {
    let mappings = run(reporting().args(["cat", "/proc/self/maps"]));
    assert_has(&mappings, "libmrcache-preload.so");
    assert!(!mappings.contains("libgcc_s"), "{mappings}");
}

#[test]
fn a_peer_that_is_only_loaded_is_left_alone() {
    let peers = [both("libucp.so.0")[0].clone(), both("libfabric.so.1")[0].clone()];
    if has(&peers) && has(&[PYTHON]) {
        assert_has(&run(&mut python("", &peers)), "] peers: none");
    }
}

/// A wheel brings its own copy of a library under another name.
#[test]
fn two_private_copies_of_libfabric_each_get_their_own_calls_and_a_feed() {
    let [fabric, _] = both("libfabric.so.1");
    if has(&[&fabric, &PYTHON.into()]) {
        let copies = ["a", "b"].map(|mark| {
            let name = format!("libfabric-{mark}.so");
            let mut bytes = fs::read(&fabric).unwrap();
            let at = bytes.windows(15).position(|it| it == b"libfabric.so.1\0").unwrap();
            bytes[at..at + 14].copy_from_slice(name.as_bytes());
            let path = scratch_dir("launcher-wheels").join(name);
            fs::write(&path, bytes).map(|()| path).unwrap()
        });
        let printed = run(python(GET_INFO, &copies).env("MRCACHE_LOG", "info"));
        assert_eq!(printed.matches("info: libfabric: ready").count(), 2, "{printed}");
        assert!(!printed.contains("libfabric.so.1"), "{printed}");
    }
}

#[test]
fn the_report_says_why_libfabric_was_not_fed_and_what_to_do() {
    let [fabric, _] = both("libfabric.so.1");
    if has(&[&fabric, &PYTHON.into()]) {
        for (monitor, advice) in
            [("memhooks", "unset FI_MR_CACHE_MONITOR"), ("userfaultfd", "none")]
        {
            let mut command = python(GET_INFO, std::slice::from_ref(&fabric));
            let printed = run(command.env("FI_MR_CACHE_MONITOR", monitor));
            assert_has(&printed, &format!("] libfabric: not fed; FI_MR_CACHE_MONITOR={monitor}"));
            assert_has(&printed, &format!("] advice: {advice}"));
        }
    }
}

/// Only the guest can show that a provider's cache then uses the monitor.
#[test]
fn a_provider_that_is_a_plug_in_takes_our_monitor_or_is_given_the_safest_of_its_own() {
    let fabric = tool("impi/lib/libfabric.so.1");
    if has(&[&fabric, &PYTHON.into()]) {
        let folder = scratch_dir("launcher-providers");
        let copy = |name: &str, flags: &[&str]| {
            run(Command::new("objcopy")
                .args(flags)
                .arg(tool("impi/lib").join(name))
                .arg(folder.join(name)))
        };
        copy("libtcp-fi.so", &[]);
        copy("libverbs-1.12-fi.so", &[]);
        copy("libverbs-1.1-fi.so", &["--strip-all"]);
        let job = || {
            let mut command = python(GET_INFO, std::slice::from_ref(&fabric));
            command
                .env("FI_PROVIDER_PATH", &folder)
                .env("MRCACHE_LOG", "info")
                .env("FI_LOG_LEVEL", "info");
            command
        };
        let printed = run(&mut job());
        assert_has(&printed, "info: libfabric: ready (libverbs-1.12-fi.so)");
        assert_has(&printed, "] libfabric: not fed (libverbs-1.1-fi.so); it is stripped");
        assert_eq!(printed.matches("Default memory monitor is: import").count(), 2, "{printed}");
        assert_has(&printed, "Default memory monitor is: uffd");
        assert!(!printed.contains("libfabric: fed"), "{printed}");

        let printed =
            run(job().env("MRCACHE_MONITORS", "none").env("FI_MR_CACHE_MONITOR", "memhooks"));
        assert_eq!(printed.matches("Default memory monitor is: disabled").count(), 3, "{printed}");
    }
}

#[test]
fn the_ucx_under_mpich_is_fed() {
    if Mpi::Mpich.is_here() {
        let printed = run_job(Mpi::Mpich.job("", true).args(Mpi::Mpich.check()));
        assert_every_way_is_right(&printed);
        assert_eq!(printed.matches("] UCX: fed").count(), 2, "{printed}");
        assert_has(&printed, ", rank 1, ");
    }
}
