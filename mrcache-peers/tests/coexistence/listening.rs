//! The `ucx` monitor. The table has its coverage.

use crate::caches::{Looks, ours};
use crate::plugin::{Peer, with};
use crate::table::stays_fresh_across;
use crate::ways;
use mrcache::available_monitors;
use std::io::Error;
use testkit::isolated;

fn refusal() -> String {
    let monitor = available_monitors().find(|monitor| monitor.name() == "ucx").unwrap();
    monitor.start().unwrap_err().to_string()
}

fn is_loaded(library: &str) -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

#[test]
fn it_does_not_load_ucx() {
    isolated(|| {
        assert!(refusal().contains("has not loaded UCX"));
        assert!(!is_loaded("libucm"));
    });
}

fn refuses_with(setting: (&str, &str)) {
    with(&[Peer::NewUcx], &[setting], || {
        let _ucx = unsafe { libloading::Library::new("libucs.so.0") }.unwrap();
        assert!(refusal().contains(setting.0), "{}", refusal());
    });
}

#[test]
fn it_refuses_where_ucx_has_no_hooks() {
    refuses_with(("UCX_MEM_MMAP_HOOK_MODE", "none"));
}

#[test]
fn it_refuses_hooks_that_miss_libcs_own_calls() {
    refuses_with(("UCX_MEM_MMAP_HOOK_MODE", "reloc"));
}

#[test]
fn it_refuses_where_ucx_has_no_events() {
    refuses_with(("UCX_MEM_EVENTS", "no"));
}

#[test]
fn it_outlives_a_dlclose_of_ucx() {
    with(&[Peer::NewUcx], &[("UCX_MEM_MODULE_UNLOAD_PREVENT_MODE", "none")], || {
        let ucx = Peer::NewUcx.open();
        let cache = ours("ucx");
        stays_fresh_across(&cache, || ucx.close());
        assert!(is_loaded("libucm") && !is_loaded("NewUcx"));
    });
}

#[test]
fn it_changes_no_errno() {
    with(&[Peer::NewUcx], &[], || {
        let (_ucx, _cache) = (Peer::NewUcx.open(), ours("ucx"));
        assert_eq!(unsafe { libc::munmap(1 as _, usize::MAX) }, -1);
        assert_eq!(Error::last_os_error().raw_os_error(), Some(libc::EINVAL));
        assert_eq!(unsafe { libc::shmdt(ways::discard().addr as _) }, -1);
        assert_eq!(Error::last_os_error().raw_os_error(), Some(libc::EINVAL));
    });
}

#[test]
fn a_hit_notices_that_a_later_patcher_has_turned_ucx_off() {
    with(&[Peer::OldUcx, Peer::OpenMpi], &[], || {
        let (ucx, cache) = (Peer::OldUcx.open(), ours("ucx"));
        let _mpi = stays_fresh_across(&cache, || Peer::OpenMpi.open());
        let case = ways::unmap();
        assert!(!cache.hits(case.addr));
        assert!(refusal().contains("patched over"));

        ucx.prime(case.addr);
        (case.change)();
        assert!(!ucx.is_fresh(case.addr), "UCX's hooks still work, so this test shows nothing");
    });
}

#[test]
fn auto_takes_it_second_and_moves_on_when_it_stops() {
    with(&[Peer::OldUcx, Peer::OpenMpi], &[], || {
        let _ucx = Peer::OldUcx.open();
        testkit::deny(libc::SYS_mremap, libc::EPERM); // `memhooks` patches with it.
        let cache = ours("auto");
        assert_eq!(Vec::from_iter(cache.monitors()), ["ucx", "uffd"]);
        let _mpi = stays_fresh_across(&cache, || Peer::OpenMpi.open());
        assert_eq!(Vec::from_iter(cache.monitors()), ["uffd"]);
        stays_fresh_across(&cache, || ());
    });
}

#[test]
fn with_uffd_a_patcher_may_come_and_go_between_two_requests() {
    with(&[Peer::OldUcx, Peer::OpenMpi], &[], || {
        let (_ucx, cache, case) = (Peer::OldUcx.open(), ours("ucx+uffd"), ways::unmap());
        cache.prime(case.addr);
        let mpi = Peer::OpenMpi.open();
        (case.change)();
        mpi.close();
        assert!(cache.is_fresh(case.addr));
    });
}
