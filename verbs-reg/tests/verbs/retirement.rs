//! What happens to a registration when its pages go.

use crate::rig::{self, PEER_LEN, Wire, bytes, fill, local, pages_of, remote, under_each_monitor};
use mrcache::{Access, Cache, Config, Handle};
use mrcache_rc::Status;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use testkit::{Pages, eventually, isolated};
use verbs_reg::{Domain, Verbs};

/// Sends a buffer, maps other bytes over it, and returns what a second send delivers.
fn send_after_replacing(domain: &Domain, cache: &Cache<Verbs>) -> Vec<u8> {
    let (wire, pages) = (Wire::new(domain), pages_of(1, 1));
    let send = || {
        let handle = cache.acquire_addr(pages.addr, 64, Access::LOCAL_READ).unwrap();
        wire.send(local(&handle, pages.addr, 64))
    };
    assert_eq!([send(), send()], [[1; 64]; 2]);
    assert_eq!(cache.counters().hits, 1);
    pages.replace(0, 1);
    fill(pages.addr, 64, 2);
    send()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_send_from_replaced_pages_moves_the_new_bytes() {
    under_each_monitor(&[], || {
        let (domain, cache) = rig::open();
        assert_eq!(send_after_replacing(&domain, &cache), [2; 64]);
    });
}

/// A read-only pin of the shared zero page would go stale at the first write, with no event.
#[test]
#[ignore = "needs an RDMA device"]
fn a_page_first_written_after_it_was_cached_for_reading_is_sent_as_written() {
    isolated(|| {
        let (domain, cache) = rig::open();
        let (wire, pages) = (Wire::new(&domain), Pages::new(1));
        assert_eq!(bytes(pages.addr, 8), [0; 8]);
        let handle = cache.acquire_addr(pages.addr, 8, Access::LOCAL_READ).unwrap();
        fill(pages.addr, 8, 3);
        assert_eq!(wire.send(local(&handle, pages.addr, 8)), [3; 8]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_control_with_nothing_watching_moves_the_old_bytes() {
    isolated(|| {
        let domain = Domain::open_first().unwrap();
        let config = Config::from_env().unwrap().with_monitors("manual").unwrap();
        let cache = Cache::new(Verbs::new(domain.clone()), config).unwrap();
        assert_eq!(send_after_replacing(&domain, &cache), [1; 64]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn freed_tail_of_a_held_entry_leaves_a_posted_transfer_intact() {
    const LARGE: usize = 4 << 20;
    const SMALL: usize = 512 << 10;
    // One heap, which serves even the large buffer and shrinks only when asked to.
    let heap = [
        ("MALLOC_ARENA_MAX", "1"),
        ("MALLOC_MMAP_THRESHOLD_", "16777216"),
        ("MALLOC_TRIM_THRESHOLD_", "1073741824"),
    ];
    under_each_monitor(&heap, || {
        let (domain, cache) = rig::open();
        let wire = Wire::new(&domain);
        let mut smalls = Vec::with_capacity(64);
        let large = vec![1u8; LARGE];
        let start = large.as_ptr() as usize;
        let old_lkey = cache.acquire(&large, Access::LOCAL_READ).unwrap().key().lkey();
        drop(large);
        // Other gaps in the heap may be filled first.
        let reuses_start = |small: &Vec<u8>| {
            (small.as_ptr() as usize..small.as_ptr() as usize + SMALL - PEER_LEN).contains(&start)
        };
        while !smalls.last().is_some_and(reuses_start) {
            assert!(smalls.len() < smalls.capacity(), "malloc does not reuse the large buffer");
            smalls.push(vec![2u8; SMALL]);
        }

        let handle = cache.acquire_addr(start, PEER_LEN, Access::LOCAL_READ).unwrap();
        assert_eq!(handle.key().lkey(), old_lkey, "the large entry should serve the small buffer");
        let message = local(&handle, start, PEER_LEN);
        // SAFETY: the buffer is not changed. The send cannot complete until a receive is posted.
        unsafe { wire.ours.post_send(handle.into_raw(), message) }.unwrap();

        // SAFETY: no preconditions.
        assert_eq!(unsafe { libc::malloc_trim(0) }, 1);
        let fresh = cache.acquire_addr(start, PEER_LEN, Access::LOCAL_READ).unwrap();
        assert_ne!(fresh.key().lkey(), old_lkey, "the whole entry should have retired");
        cache.reclaim().unwrap();
        assert_eq!(cache.counters().registrations, 2);
        assert!(wire.ours.poll().unwrap().is_none(), "the send should still be in flight");

        let inbox = wire.peer(PEER_LEN);
        // SAFETY: the peer's memory is not used until the completion has come.
        unsafe { wire.theirs.post_recv(0, inbox) }.unwrap();
        let sent = wire.ours.wait().unwrap().check().unwrap();
        wire.theirs.wait().unwrap().check().unwrap();
        assert!(bytes(inbox.addr, PEER_LEN) == [2; PEER_LEN]);
        // SAFETY: the word is the handle that was posted.
        let handle = unsafe { Handle::<Verbs>::from_raw(sent.wr_id) };
        assert!(handle.is_retired());
        drop(handle);
        eventually("the last holder frees the entry", || cache.counters().registrations == 1);
        assert!(wire.send(local(&fresh, start, PEER_LEN)) == [2; PEER_LEN]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_transport_is_told_once_of_each_retired_remote_key() {
    under_each_monitor(&[], || {
        let domain = Domain::open_first().unwrap();
        let (sender, notices) = mpsc::channel();
        let cache = rig::cache_on(
            Verbs::new(domain.clone())
                .on_retire(move |key, request| {
                    sender.send((key.rkey(), request.range(), thread::current().id())).unwrap();
                })
                .unwrap(),
        );
        let (wire, pages) = (Wire::new(&domain), pages_of(1, 2));
        drop(cache.acquire_addr(pages.addr, pages.len, Access::LOCAL_WRITE).unwrap());
        let handle = cache.acquire_addr(pages.addr, pages.len, Access::REMOTE_READ).unwrap();
        let exposed = remote(&handle, pages.addr);

        pages.replace(1, 1);
        let (rkey, range, thread) = notices.recv_timeout(Duration::from_secs(30)).unwrap();
        assert_eq!((rkey, range), (exposed.rkey, rig::range(&pages)));
        assert_ne!(thread, thread::current().id(), "the notice ran on the event path");

        assert_eq!(wire.peer_reads(8, exposed), Ok(vec![1; 8]), "held means valid");
        drop(handle);
        eventually("both entries are reclaimed", || cache.counters().registrations == 0);
        assert_eq!(wire.peer_reads(8, exposed), Err(Status::RemoteAccessError));
        drop(cache);
        assert_eq!(notices.try_iter().count(), 0);
    });
}
