//! rustix makes its system calls with instructions of its own, which the hooks patch.
#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]

use conformance::{Judge, UringJudge, is_fresh};
use mrcache::{Cache, Config};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use std::ffi::c_void;
use testkit::{Pages, isolated};

type Change = unsafe fn(*mut c_void, usize) -> rustix::io::Result<()>;

/// # Safety
/// Nothing uses what is at the address.
unsafe fn map(at: *mut c_void, len: usize, how: MapFlags) -> rustix::io::Result<()> {
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | how);
    // SAFETY: the caller's promise.
    unsafe { mm::mmap_anonymous(at, len, rights, flags) }.map(drop)
}

#[test]
fn its_calls_are_heard_without_userfaultfd() {
    // SAFETY: each is given scratch memory, which it leaves mapped.
    let changes: [(&str, Change); _] = unsafe {
        [
            ("madvise", |at, len| mm::madvise(at, len, Advice::LinuxDontNeed)),
            ("mmap", |at, len| map(at, len, MapFlags::FIXED)),
            ("munmap", |at, len| mm::munmap(at, len).and(map(at, len, MapFlags::FIXED_NOREPLACE))),
            ("mremap", |at, len| {
                let other = std::mem::ManuallyDrop::new(Pages::new(4)).addr as *mut c_void;
                mm::mremap_fixed(other, len, len, MremapFlags::MAYMOVE, at).map(drop)
            }),
        ]
    };
    isolated(|| {
        let (judge, registrar) = match UringJudge::open() {
            Ok(opened) => opened,
            Err(why) => return testkit::skip(&why),
        };
        testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
        let (cache, pages) = (Cache::new(registrar, Config::default()).unwrap(), Pages::new(4));
        // SAFETY: the pages are mapped, and each slice lasts for one check.
        let bytes = || unsafe { std::slice::from_raw_parts_mut(pages.addr as *mut u8, pages.len) };
        for (name, change) in changes {
            assert!(is_fresh(&judge, &cache, bytes()));
            let hits = cache.counters().hits;
            assert!(is_fresh(&judge, &cache, bytes()) && cache.counters().hits > hits, "{name}");
            // SAFETY: the pages are scratch memory.
            unsafe { change(pages.addr as *mut c_void, pages.len) }.unwrap();
            assert!(is_fresh(&judge, &cache, bytes()), "{name}");
        }
        assert_eq!(cache.monitors().collect::<Vec<_>>(), ["memhooks"]);
    });
}
