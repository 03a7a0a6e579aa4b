//! Running a test on `stand_in.c`, for the calls and the failures that Soft-RoCE lacks.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use testkit::{cc, isolated_with, scratch_dir};
use verbs_reg::Domain;

/// More failures than any test provokes.
pub const ALWAYS: c_int = c_int::MAX;

pub struct StandIn(libloading::Library);

/// Builds the stand-in with `defines`, and runs `body` in a process that takes it for libibverbs.
pub fn on_stand_in(defines: &[&str], body: impl FnOnce(StandIn)) {
    if !Path::new("/usr/include/infiniband/verbs.h").exists() {
        return testkit::skip("libibverbs' headers are not installed");
    }
    let prepare = |command: &mut std::process::Command| {
        let dir = scratch_dir(&std::thread::current().name().unwrap().replace("::", "-"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs/stand_in.c");
        let shared = ["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1", source, "-o"];
        testkit::run(cc().args(defines).args(shared).arg(dir.join("libibverbs.so.1")));
        command.env("LD_LIBRARY_PATH", dir);
    };
    // SAFETY: the library has no constructors.
    let load = || unsafe { libloading::Library::new("libibverbs.so.1") }.unwrap();
    isolated_with(prepare, || body(StandIn(load())));
}

impl StandIn {
    /// A domain on each of its devices, with the log cleared.
    pub fn domains(&self) -> [Domain; 2] {
        let domains = ["nic0", "nic1"].map(|name| Domain::open(name).unwrap());
        self.calls();
        domains
    }

    /// Fails the next `times` calls whose line in the log starts with `prefix`.
    pub fn fail(&self, prefix: &str, errno: c_int, times: c_int) {
        type Fail = unsafe extern "C" fn(*const c_char, c_int, c_int);
        let prefix = CString::new(prefix).unwrap();
        // SAFETY: that is its type, and it copies the string.
        unsafe { self.0.get::<Fail>(b"stand_in_fail").unwrap()(prefix.as_ptr(), errno, times) };
    }

    /// Fails registrations of addresses from `from` on with `errno`, while there are `most`.
    pub fn limit(&self, from: usize, most: c_int, errno: c_int) {
        type Limit = unsafe extern "C" fn(u64, c_int, c_int);
        // SAFETY: that is its type.
        unsafe { self.0.get::<Limit>(b"stand_in_limit").unwrap()(from as u64, most, errno) };
    }

    /// Refuses these verbs flags with `EOPNOTSUPP`, as EFA does.
    pub fn lack(&self, flags: u32) {
        // SAFETY: that is its type.
        unsafe { self.0.get::<unsafe extern "C" fn(u32)>(b"stand_in_lack").unwrap()(flags) };
    }

    /// Has each call from now on wait until `count` of them are under way.
    pub fn meet(&self, count: u32) {
        // SAFETY: that is its type.
        unsafe { self.0.get::<unsafe extern "C" fn(u32)>(b"stand_in_meet").unwrap()(count) };
    }

    /// How many calls have come from other threads than the first one did.
    pub fn calls_from_other_threads(&self) -> c_int {
        type Count = unsafe extern "C" fn() -> c_int;
        // SAFETY: that is its type.
        unsafe { self.0.get::<Count>(b"stand_in_calls_from_other_threads").unwrap()() }
    }

    /// The first hundred or so of the calls since the last look.
    pub fn calls(&self) -> Vec<String> {
        type Take = unsafe extern "C" fn(*mut u8, usize);
        let mut log = [0; 8192];
        // SAFETY: that is its type, and it writes no more than it is told to.
        unsafe { self.0.get::<Take>(b"stand_in_take_log").unwrap()(log.as_mut_ptr(), log.len()) };
        let log = CStr::from_bytes_until_nul(&log).unwrap().to_str().unwrap();
        log.lines().map(Into::into).collect()
    }
}
