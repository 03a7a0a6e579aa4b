//! Attaching, resolving and detaching, one step at a time.

use crate::rank::{RIGHTS, Rank, refusal};
use mrcache::{AcquireOptions, AddrRange, RegistrarError};
use mrcache_window::{Error, ErrorKind, ProcessRead, Remote, RemoteRead};
use std::sync::{Arc, OnceLock};
use testkit::{Pages, page_size};

pub fn a_rank_reaches_itself_and_its_peers_straight_after_an_attach(rank: &Rank) {
    let (window, pages) = (rank.dynamic(), Pages::new(2));
    for round in 0..20 {
        let (mine, exact) = (pages.addr + 64 + round * 8, round % 2 == 1);
        let options = if exact { AcquireOptions::new().uncached() } else { AcquireOptions::new() };
        window.attach_with(mine, 16, RIGHTS, options).unwrap();
        let own = window.resolve(rank.me, mine as u64, 8).unwrap();
        rank.put(rank.me, own, round as u64);
        assert_eq!((own.addr(), rank.get(rank.me, own)), (mine as u64, round as u64));

        // A cached key exposes the page, but only the region resolves.
        let region = AddrRange::new(mine, 16).unwrap();
        let exposed = if exact { region } else { region.to_pages() };
        assert_eq!(rank.probe().range_of(own.key()), Some(exposed));
        let (theirs, key) = (rank.share(mine as u64)[rank.next], rank.share(own.key())[rank.next]);
        refusal(window.resolve(rank.next, theirs - 8, 8), ErrorKind::NotAttached, "not attached");
        refusal(window.resolve(rank.next, theirs + 9, 8), ErrorKind::OutOfRange, "run past");

        let peer = window.resolve(rank.next, theirs + 8, 8).unwrap();
        assert_eq!(peer, Remote::new(theirs + 8, key));
        rank.put(rank.next, peer, 100 + round as u64);
        rank.barrier();
        assert_eq!(rank.get(rank.me, Remote::new(mine as u64 + 8, 0)), 100 + round as u64);

        window.detach(mine).unwrap();
        assert_eq!(rank.probe().range_of(own.key()).is_none(), exact);
        refusal(window.resolve(rank.me, mine as u64, 8), ErrorKind::NotAttached, "not attached");
        rank.barrier();
        refusal(window.resolve(rank.next, theirs, 8), ErrorKind::NotAttached, "not attached");
        rank.barrier();
    }
    window.attach_with(pages.addr, 8, RIGHTS, AcquireOptions::new().uncached()).unwrap();
    window.attach(pages.page(1), 8, RIGHTS).unwrap();
    window.free(&rank.group).unwrap();
    rank.windows.cache().flush().unwrap();
    rank.assert_nothing_pinned();
}

pub fn bad_requests_get_clear_errors_and_the_window_works_on(rank: &Rank) {
    use ErrorKind::*;
    let (window, pages) = (rank.dynamic(), Pages::new((8192 * 16_usize).div_ceil(page_size())));
    let (mine, theirs) = (pages.addr + 16, rank.share(pages.addr as u64 + 16)[rank.next]);
    let works = |offset| assert!(window.resolve(rank.next, theirs + offset, 16).is_ok());
    window.attach(mine, 16, RIGHTS).unwrap();
    window.attach(mine + 16, 16, RIGHTS).unwrap();
    rank.barrier();

    let error = refusal(window.resolve(rank.next, theirs + 32, 1), NotAttached, "is not attached");
    assert_eq!(error.rank(), Some(rank.next));
    refusal(window.resolve(rank.next, theirs + 8, 16), OutOfRange, "must lie in one region");
    refusal(window.resolve(rank.size, theirs, 1), BadArgument, "there is no rank");
    for (addr, len) in [(mine, 16), (mine - 1, 2), (mine + 31, 2), (mine + 4, 4), (mine - 8, 64)] {
        refusal(window.attach(addr, len, RIGHTS), Overlap, "overlap the 16 bytes attached");
    }
    refusal(window.attach(mine + 64, 0, RIGHTS), BadArgument, "empty");
    refusal(window.attach(mine + 64, usize::MAX, RIGHTS), BadArgument, "wrap");
    refusal(window.attach(0, 8, RIGHTS), BadArgument, "null");
    refusal(window.detach(mine + 1), NotAttached, "no attached region starts at");
    let exact = AcquireOptions::new().uncached();
    rank.probe().before_register.set_error();
    refusal(window.attach_with(mine + 32, 16, RIGHTS, exact), RegistrarFailed, "injected");
    // The cache looks at the memory once the registrar has refused it.
    let guarded = Pages::new(1);
    // SAFETY: nothing uses the page.
    assert_eq!(unsafe { libc::mprotect(guarded.addr as _, guarded.len, libc::PROT_NONE) }, 0);
    for (addr, kind, words) in [(guarded.addr, Protected, "memory is"), (4096, Unmapped, "mapped")]
    {
        rank.probe().before_register.set(|| Err(RegistrarError::new(libc::EFAULT, "")));
        refusal(window.attach_with(addr, 16, RIGHTS, exact), kind, words);
    }
    rank.probe().in_key_function.set_panic();
    refusal(window.attach_with(mine + 32, 16, RIGHTS, exact), Panicked, "injected");
    works(0);
    works(16);
    rank.barrier();

    for index in 2..4096 {
        window.attach(mine + index * 16, 16, RIGHTS).unwrap();
    }
    refusal(window.attach(mine + 4096 * 16, 16, RIGHTS), TableFull, "table of 4096 regions");
    window.detach(mine + 16).unwrap();
    refusal(window.detach(mine + 16), NotAttached, "no attached region starts at");
    window.attach(mine + 4096 * 16, 16, RIGHTS).unwrap();
    rank.barrier();
    (0..=4096).filter(|index| *index != 1).for_each(|index| works(index * 16));
    refusal(window.resolve(rank.next, theirs + 16, 1), NotAttached, "is not attached");
    window.free(&rank.group).unwrap();
}

pub fn an_attach_that_is_overtaken_while_it_registers_is_refused(rank: &Rank) {
    let (pages, exact) = (Pages::new(1), AcquireOptions::new().uncached());
    let windows = rank.windows.clone().with_capacity(1);
    let window = Arc::new(windows.create_dynamic(&rank.group, Arc::clone(&rank.reader)).unwrap());
    for (offset, kind) in [(8, ErrorKind::Overlap), (64, ErrorKind::TableFull)] {
        let (rival, addr) = (Arc::clone(&window), pages.addr + offset);
        rank.probe().before_register.set(move || {
            rival.attach_with(addr, 16, RIGHTS, exact).unwrap();
            Ok(())
        });
        refusal(window.attach_with(pages.addr, 16, RIGHTS, exact), kind, "16 bytes at");
        refusal(window.resolve(rank.me, pages.addr as u64, 1), ErrorKind::NotAttached, "attached");
        window.detach(addr).unwrap();
    }
    Arc::into_inner(window).unwrap().free(&rank.group).unwrap();
    rank.assert_nothing_pinned();
}

pub fn offsets_count_from_the_start_of_the_cache_entry(rank: &Rank) {
    /// Each rank's table is at offset 0 of its registration.
    struct ByOffset(Arc<ProcessRead>, Arc<OnceLock<Vec<u64>>>);

    impl RemoteRead for ByOffset {
        fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
            self.0.read(rank, Remote::new(self.1.get().unwrap()[rank] + from.addr(), 0), into)
        }
    }

    let (pages, tables) = (Pages::new(2), Arc::default());
    let reader = ByOffset(Arc::clone(&rank.reader), Arc::clone(&tables));
    let windows = rank.windows.clone().with_offset_addressing();
    let window = windows.create_dynamic(&rank.group, reader).unwrap();
    tables.set(rank.share(rank.probe().newest().start() as u64)).unwrap();
    drop(windows.cache().acquire_addr(pages.addr, pages.len, RIGHTS).unwrap());
    window.attach(pages.page(1) + 24, 16, RIGHTS).unwrap();
    let theirs = rank.share(pages.page(1) as u64)[rank.next];
    assert_eq!(window.resolve(rank.next, theirs + 32, 8).unwrap().addr(), page_size() as u64 + 32);
    window.free(&rank.group).unwrap();
}

pub fn a_corrupt_or_newer_table_is_refused_and_the_window_works_on(rank: &Rank) {
    let (window, pages) = (rank.dynamic(), Pages::new(1));
    let (table, places) = (rank.probe().newest().start() as u64, rank.share(pages.addr as u64));
    let resolve = |peer: usize| window.resolve(peer, places[peer], 8);
    let damage = [
        (0, 1, ErrorKind::CorruptTable, "does not start"),
        (8, 3, ErrorKind::NewerTable, "has version 2"),
        (40, 1, ErrorKind::CorruptTable, "fails its checksum"),
        (64 + 24, 1, ErrorKind::CorruptTable, "slots do not match"),
    ];
    for (offset, bits, kind, words) in damage {
        let word = Remote::new(table + offset, 0);
        let flip_on_rank_0 = || {
            rank.barrier();
            if rank.me == 0 {
                rank.put(0, word, rank.get(0, word) ^ u64::to_le(bits));
            }
            rank.barrier();
        };
        window.attach(pages.addr, 8, RIGHTS).unwrap();
        flip_on_rank_0();
        assert_eq!(refusal(resolve(0), kind, words).rank(), Some(0));
        resolve(1).unwrap();
        flip_on_rank_0();
        resolve(0).unwrap();
        rank.barrier();
        window.detach(pages.addr).unwrap();
    }

    // A rank that drops its window without the others takes its table with it.
    window.attach(pages.addr, 8, RIGHTS).unwrap();
    let window = Some(window).filter(|_| rank.me != 0);
    rank.barrier();
    if let Some(window) = &window {
        let kind = window.resolve(0, places[0], 8).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Read | ErrorKind::CorruptTable), "{kind:?}");
        window.resolve(1, places[1], 8).unwrap();
    }
    rank.barrier();
}

pub fn a_region_outlives_the_freeing_of_its_neighbour(rank: &Rank) {
    let (window, pages, cache) = (rank.dynamic(), Pages::new(4), rank.windows.cache());
    let entry = cache.acquire_addr(pages.addr, pages.len, RIGHTS).unwrap();
    window.attach(pages.addr, 64, RIGHTS).unwrap();
    let (key, theirs) = (entry.key().0, rank.share(pages.addr as u64)[rank.next]);
    let before = window.resolve(rank.next, theirs, 8).unwrap();
    assert_eq!(before.key(), rank.share(key)[rank.next], "the region is inside the entry");

    pages.replace(2, 2);
    assert!(entry.is_retired());
    drop(entry);
    cache.flush().unwrap();
    rank.barrier();
    assert_eq!(window.resolve(rank.next, theirs, 8), Ok(before));
    assert!(rank.probe().range_of(key).is_some());
    rank.barrier();

    window.detach(pages.addr).unwrap();
    cache.reclaim().unwrap();
    assert_eq!(rank.probe().range_of(key), None);
    window.free(&rank.group).unwrap();
}
