//! Tables and data over a real RDMA device.

use crate::rank::{RIGHTS, Rank, refusal};
use mrcache::{Access, AcquireOptions, Cache, Config};
use mrcache_rc::{Address, Local, QueuePair, Status};
use mrcache_window::{ErrorKind, Group, Remote, VerbsRead, Windows, agree};
use std::sync::Arc;
use testkit::{Pages, page_size};
use verbs_reg::{Domain, Verbs};

/// A queue pair to each rank, this one included.
fn connect(rank: &Rank, domain: &Domain) -> Arc<Vec<QueuePair>> {
    let pairs: Vec<_> = (0..rank.size).map(|_| QueuePair::new(domain).unwrap()).collect();
    let mine: Vec<_> = pairs.iter().map(|pair| pair.address().to_bytes()).collect();
    let mut all = vec![[0; Address::LEN]; rank.size * rank.size];
    rank.group.gather(mine.as_flattened(), all.as_flattened_mut()).unwrap();
    for (peer, pair) in pairs.iter().enumerate() {
        pair.connect(Address::from_bytes(all[peer * rank.size + rank.me])).unwrap();
    }
    Arc::new(pairs)
}

pub fn puts_and_gets_go_through_resolved_keys_over_rdma(rank: &Rank) {
    let (group, domain) = (&rank.group, Domain::open_first().unwrap());
    let cache = Cache::new(Verbs::new(domain.clone()), Config::from_env().unwrap()).unwrap();
    let windows = Windows::new(cache, |key| key.rkey().into()).unwrap();
    let (pairs, scratch, cache) = (connect(rank, &domain), Pages::new(1), windows.cache());
    let handle = cache.acquire_addr(scratch.addr, 8, Access::LOCAL_WRITE).unwrap();
    let local = Local { addr: scratch.addr, len: 8, lkey: handle.key().lkey() };
    let wire = |place: Remote| mrcache_rc::Remote { addr: place.addr(), rkey: place.key() as u32 };
    let load = |addr: usize| rank.get(rank.me, Remote::new(addr as u64, 0));
    let put = |peer: usize, to: Remote, value: u64| {
        rank.put(rank.me, Remote::new(scratch.addr as u64, 0), value);
        // SAFETY: no reference points into either side, and we wait for the end.
        unsafe { pairs[peer].post_write(0, local, wire(to)).unwrap() };
        pairs[peer].wait().unwrap().status
    };
    let get = |peer: usize, from: Remote| {
        rank.put(rank.me, Remote::new(scratch.addr as u64, 0), 0);
        // SAFETY: as above.
        unsafe { pairs[peer].post_read(0, local, wire(from)).unwrap() };
        pairs[peer].wait().unwrap().check().unwrap();
        load(scratch.addr)
    };
    let stamp = |rank: usize| 0xabc0 + rank as u64;
    let round_trip = |peer: usize, place: Remote| {
        assert_eq!(put(peer, place, stamp(peer)), Status::Success);
        assert_eq!(get(peer, place), stamp(peer));
    };

    let fixed = windows.allocate(group, 64 + rank.me * 8, RIGHTS).unwrap();
    round_trip(rank.next, fixed.resolve(rank.next, 56, 8).unwrap());
    rank.barrier();
    assert_eq!(load(fixed.local().start() + 56), stamp(rank.me));
    fixed.free(group).unwrap();

    let lent = Arc::clone(&pairs);
    // SAFETY: the reader keeps the queue pairs alive, and this thread uses them one call at a time.
    let reader = unsafe { VerbsRead::new(cache, move |peer| Ok(lent[peer].as_raw())) };
    let window = windows.create_dynamic(group, agree(group, reader).unwrap()).unwrap();
    let pages = Pages::new(8);
    let (mine, theirs) = (pages.addr, rank.share(pages.addr as u64)[rank.next]);
    drop(cache.acquire_addr(mine, pages.len, RIGHTS).unwrap());
    window.attach(mine, 8, RIGHTS).unwrap();
    round_trip(rank.me, window.resolve(rank.me, mine as u64, 8).unwrap());

    // A table too long for one read, of regions whose cache entry then loses its other pages.
    (1..2000).for_each(|index| window.attach(mine + index * 8, 8, RIGHTS).unwrap());
    pages.replace(4, 4);
    cache.flush().unwrap();
    let (exact, last) = (AcquireOptions::new().uncached(), 7 * page_size());
    window.attach_with(mine + last, 8, RIGHTS, exact).unwrap();
    rank.barrier();
    let offsets = [8, 1999 * 8, last];
    let places =
        offsets.map(|offset| window.resolve(rank.next, theirs + offset as u64, 8).unwrap());
    places.iter().for_each(|place| round_trip(rank.next, *place));
    rank.barrier();
    assert_eq!(offsets.map(|offset| load(mine + offset)), [stamp(rank.me); 3]);

    window.detach(mine + last).unwrap();
    rank.barrier();
    refusal(window.resolve(rank.next, places[2].addr(), 8), ErrorKind::NotAttached, "attached");
    rank.barrier();
    // The refusal breaks both ends of the connection, so only one rank tries.
    if rank.me == 0 {
        assert_eq!(put(rank.next, places[2], 1), Status::RemoteAccessError);
        refusal(window.resolve(rank.next, theirs, 8), ErrorKind::Read, "ibv_wc_status");
    }
    window.free(group).unwrap();
    assert_eq!(load(mine + last), stamp(rank.me));
    drop(handle);
    cache.flush().unwrap();
    assert_eq!(cache.counters().registrations, 0);
}
