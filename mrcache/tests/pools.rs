//! Registrations that the caller makes outright.

mod recorder;

use mrcache::{Access, AcquireOptions, AddrRange, Cache, Capabilities, ErrorKind, Pool};
use recorder::{Recorder, key, open, open_declaring, page, pages, take};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use testkit::{isolated, page_size};

const PLAIN: AcquireOptions = AcquireOptions::new();

fn register(cache: &Cache<Recorder>, range: AddrRange) -> Pool<Recorder> {
    cache.register(range.start(), range.len(), Access::LOCAL_WRITE, PLAIN).unwrap()
}

fn is_found(cache: &Cache<Recorder>, range: AddrRange, access: Access) -> bool {
    cache.find(range.start(), range.len(), access, PLAIN).unwrap().is_some()
}

fn hits_quickly(cache: &Cache<Recorder>, addr: usize) -> bool {
    key(cache, AddrRange::saturating(addr, 1)); // The thread takes its seat.
    let attempt = cache.quick_hit(addr, 1, Access::LOCAL_WRITE, &PLAIN);
    attempt.map_err(|it| drop(cache.go_on(addr, 1, Access::LOCAL_WRITE, &PLAIN, it))).is_ok()
}

#[test]
fn a_pool_serves_quickly_in_any_memory_under_any_settings_and_then_no_more() {
    for options in [
        "monitors=none",
        "monitors=auto",
        "monitors=auto,strict=on",
        "max_entries=0",
        "max_bytes=1",
    ] {
        isolated(|| {
            let ((cache, probe), len) = (open(options), 64 * page_size());
            for (prot, flags) in
                [(3, libc::MAP_PRIVATE), (3, libc::MAP_SHARED), (0, libc::MAP_PRIVATE)]
            {
                // SAFETY: the mapping is new.
                let addr = unsafe {
                    libc::mmap(std::ptr::null_mut(), len, prot, flags | libc::MAP_ANONYMOUS, -1, 0)
                } as usize;
                let (pool, part) = (
                    register(&cache, AddrRange::saturating(addr, len)),
                    AddrRange::saturating(addr + 5000, 100),
                );
                assert_eq!(key(&cache, part), *pool.handle().key(), "{options}");
                assert!(
                    is_found(&cache, part, Access::LOCAL_WRITE) && hits_quickly(&cache, addr),
                    "{options}"
                );
                assert!(!cache.evict().unwrap());
                pool.deregister().unwrap();
                assert!(probe.live() == 0 && !is_found(&cache, part, Access::LOCAL_WRITE));
            }
            assert_eq!(probe.get().made, 3);
        });
    }
}

#[test]
fn a_change_that_is_heard_retires_it() {
    for options in ["monitors=auto", "monitors=uffd"] {
        isolated(|| {
            let ((cache, _), memory) = (open(options), testkit::Pages::new(8));
            let pool = register(&cache, AddrRange::saturating(memory.addr, 8 * page_size()));
            // SAFETY: the pages are the test's own, and nothing uses them.
            unsafe { libc::madvise(memory.addr as _, page_size(), libc::MADV_DONTNEED) };
            assert!(pool.handle().is_retired());
            assert_eq!(key(&cache, AddrRange::saturating(memory.addr, 1)), 2);
        });
    }
}

#[test]
fn a_handle_keeps_it_valid_but_not_in_service() {
    let (cache, probe) = open("background=off");
    let pool = register(&cache, pages(0, 8));
    let held = take(&cache, pages(1, 1)).canonical();
    assert_eq!(pool.deregister().unwrap_err().kind(), ErrorKind::StillHeld);
    assert!(probe.is_live(*held.key()) && !is_found(&cache, pages(1, 1), Access::LOCAL_WRITE));
    drop(held);
    assert_eq!(probe.live(), 0);
}

#[test]
fn it_replaces_what_it_covers_and_is_itself_never_merged_or_replaced() {
    let (cache, probe) = open("background=off");
    key(&cache, pages(10, 2));
    key(&cache, pages(0, 40));
    let (pool, twin) = (register(&cache, pages(8, 8)), register(&cache, pages(8, 8)));
    cache.invalidate(pages(0, 1));
    assert_eq!(take(&cache, pages(15, 2)).range(), pages(15, 2));
    (30..40).for_each(|len| _ = key(&cache, pages(0, len)));
    assert!(!pool.handle().is_retired() && !twin.handle().is_retired());
    drop(cache);
    assert_eq!(probe.live(), 2);
    drop((pool, twin));
    assert!(probe.live() == 0 && probe.get().dropped);
}

#[test]
fn it_serves_fewer_rights_only_where_rights_nest() {
    let all = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
    for (declared, nests) in
        [(Capabilities::new().nested_rights().exact_ranges(), true), (Capabilities::new(), false)]
    {
        let (cache, _) = open_declaring(declared, "");
        let _pool = cache.register(page(0), 8 * page_size(), all, PLAIN).unwrap();
        let found = [all, Access::REMOTE_READ, Access::LOCAL_READ, Access::REMOTE_ATOMIC]
            .map(|access| is_found(&cache, pages(1, 1), access));
        assert_eq!(found, [true, nests, nests, false]);
    }
}

#[test]
fn an_event_during_its_registration_has_it_registered_again() {
    isolated(|| {
        let ((cache, probe), is_first) = (open(""), AtomicBool::new(true));
        probe.on_register(move |request| {
            is_first.swap(false, SeqCst).then(|| mrcache::monitor::manual::report(request.range()));
            Ok(())
        });
        let pool = register(&cache, pages(0, 8));
        assert_eq!((*pool.handle().key(), key(&cache, pages(1, 1)), probe.live()), (2, 2, 1));
        let refused = cache.register(page(9), 1, Access::LOCAL_READ, PLAIN.uncached());
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::BadOption);
    });
}

#[test]
fn a_cancelled_transfer_inside_it_leaves_it_in_service() {
    let ((cache, _), buffer) = (open(""), vec![0_u8; 100]);
    let pool = register(&cache, AddrRange::of(&buffer).to_pages());
    drop(cache.acquire_owned(buffer, Access::LOCAL_WRITE).unwrap());
    assert!(!pool.handle().is_retired());
}

#[test]
fn it_is_not_rounded_out_over_pages_that_nobody_has_vouched_for() {
    let (cache, _) =
        open_declaring(Capabilities::new().alignment(16 * page_size()), "monitors=none");
    assert_eq!(register(&cache, pages(4, 4)).handle().range(), pages(4, 4));
}

#[test]
fn it_goes_before_a_larger_entry_that_needs_a_check() {
    // The longer entry fills a bucket of the table's root, where the pool begins.
    for (len, is_pool_first) in
        [(1 << 20, false), (1 << 20, true), (96 << 20, false), (96 << 20, true)]
    {
        isolated(|| {
            let ((cache, _), flags) =
                (open("monitors=auto"), libc::MAP_SHARED | libc::MAP_ANONYMOUS);
            // SAFETY: the mapping is new.
            let addr = unsafe { libc::mmap(std::ptr::null_mut(), len, 3, flags, -1, 0) } as usize;
            let (whole, middle) = (AddrRange::saturating(addr, len), addr + len / 2);
            let _earlier = (!is_pool_first).then(|| take(&cache, whole));
            let pool = register(&cache, AddrRange::saturating(middle, len / 4));
            let around = key(&cache, whole);
            assert_eq!(key(&cache, AddrRange::saturating(middle, 100)), *pool.handle().key());
            assert!(hits_quickly(&cache, middle) && hits_quickly(&cache, middle + len / 4 - 1));
            pool.deregister().unwrap();
            assert_eq!(key(&cache, AddrRange::saturating(middle, 100)), around);
        });
    }
}
