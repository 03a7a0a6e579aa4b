//! Forks, closing, and who frees the protection domain.

use crate::rig::{
    self, Wire, bytes, fill, local, pages_of, pinned_bytes, remote, under_each_monitor,
};
use mrcache::{Access, AcquireOptions, ErrorKind};
use mrcache_rc::Status;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use testkit::{in_fork, isolated};
use verbs_reg::{Domain, Verbs};

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_leaves_its_parents_registrations_working() {
    // By default the parent itself would end the idle one.
    under_each_monitor(&[("MRCACHE_FORK", "keep")], || {
        let (domain, cache) = rig::open();
        let (wire, pages) = (Wire::new(&domain), pages_of(1, 3));
        let (access, uncached) = (Access::REMOTE_WRITE, AcquireOptions::new().uncached());
        let held = cache.acquire_addr(pages.page(0), 8, access).unwrap();
        let alone = cache.acquire_with(pages.page(1), 8, access, uncached).unwrap();
        let idle = remote(&cache.acquire_addr(pages.page(2), 8, access).unwrap(), pages.page(2));
        let keys = [remote(&held, pages.page(0)), remote(&alone, pages.page(1)), idle];

        let mut all = Some((held, alone, cache, wire, domain));
        in_fork(|| {
            let (held, alone, cache, wire, domain) = all.take().unwrap();
            drop((held, alone));
            let error = cache.acquire_addr(pages.page(2), 8, access).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Forked, "{error}");
            cache.flush().unwrap();
            drop((cache, wire, domain));

            // What the error advises works.
            let (domain, cache) = rig::open();
            fill(pages.addr, 8, 9);
            let handle = cache.acquire_addr(pages.addr, 8, access).unwrap();
            assert_eq!(Wire::new(&domain).send(local(&handle, pages.addr, 8)), [9; 8]);
            std::process::exit(0); // With the exit handlers.
        });

        let (_held, _alone, cache, wire, _domain) = all.unwrap();
        // A write breaks any page that the fork left shared.
        fill(pages.addr, pages.len, 2);
        for key in keys {
            assert_eq!(wire.peer_writes(3, 8, key), Status::Success);
            assert_eq!(bytes(key.addr as usize, 8), [3; 8]);
        }
        assert_eq!(cache.acquire_addr(pages.page(2), 8, access).unwrap().key().rkey(), idle.rkey);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_callers_domain_can_be_freed_once_the_cache_and_the_last_handle_are_gone() {
    type Alloc = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    type Dealloc = unsafe extern "C" fn(*mut c_void) -> c_int;
    isolated(|| {
        let device = Domain::open_first().unwrap();
        let (pages, before) = (pages_of(1, 2), pinned_bytes());
        // SAFETY: the types are the header's, and a domain starts with its context. The first
        // attempt to free it fails, as we assert.
        unsafe {
            let library = libloading::Library::new("libibverbs.so.1").unwrap();
            let dealloc = library.get::<Dealloc>(b"ibv_dealloc_pd").unwrap();
            let pd = library.get::<Alloc>(b"ibv_alloc_pd").unwrap()(*device.as_raw().cast());
            let cache = rig::cache_on(Verbs::new(Domain::from_raw(pd).unwrap()));
            drop(cache.acquire_addr(pages.page(0), 8, Access::LOCAL_WRITE).unwrap());
            let handle = cache.acquire_addr(pages.page(1), 8, Access::LOCAL_WRITE).unwrap();
            let mr_pd = *handle.key().as_raw().cast::<*mut c_void>().add(1);
            assert_eq!(mr_pd, pd);

            drop(cache);
            assert_eq!(dealloc(pd), libc::EBUSY);
            drop(handle);
            assert_eq!(pinned_bytes(), before);
            assert_eq!(dealloc(pd), 0);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn another_bindings_owner_lives_until_the_last_handle_and_is_not_dropped_by_a_child() {
    isolated(|| {
        let (owner, pages) = (Arc::new(Domain::open_first().unwrap()), pages_of(1, 1));
        let alive = Arc::downgrade(&owner);
        // SAFETY: the owner keeps its domain allocated.
        let domain = unsafe { Domain::from_owner(owner.as_raw(), owner.clone()) }.unwrap();
        let mut domain = Some(domain);
        drop(owner);
        in_fork(|| {
            domain = None;
            assert_eq!(alive.strong_count(), 1);
        });
        let cache = rig::cache_on(Verbs::new(domain.unwrap()));
        let handle = cache.acquire_addr(pages.addr, 8, Access::LOCAL_WRITE).unwrap();
        drop(cache);
        assert_eq!(alive.strong_count(), 1);
        drop(handle);
        assert_eq!(alive.strong_count(), 0);
    });
}
