//! What a program may go on doing with memory that is cached, and therefore watched.

use crate::memory::{
    DEFAULT_MAP_LIMIT, HUGE_PAGE, advise, anonymous, discard, has_default_map_limit, map_over,
    mappings_in, part, register_elsewhere, remap, touch, try_map, unmap, unmergeable_page,
};
use crate::pins::{SETS, assert_cached, assert_fresh, open, under_each_set, with_pins};
use crate::recorder::monitored;
use crate::side_effects::{has_huge_pages, transparent};
use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MREMAP_MAYMOVE};
use monitor_core::{AddrRange, page_size};
use mrcache::Access;
use test_registrar::Numbering;
use uring_reg::Uring;

#[test]
fn a_partly_cached_mapping_can_grow_move_and_shrink() {
    under_each_set(|cache| {
        let old = anonymous(16);
        touch(old);
        assert_cached(cache, part(old, 5, 2));
        let grown = remap(old, 4 * old.len(), MREMAP_MAYMOVE, 0).unwrap();
        // SAFETY: the mapping is ours.
        assert_eq!(unsafe { *(grown.start() as *const u8) }, 1);
        assert_cached(cache, part(map_over(old), 5, 2));
        assert_cached(cache, part(grown, 30, 4));
        remap(grown, 32 * page_size(), 0, 0).unwrap();
        remap(part(grown, 0, 32), grown.len(), 0, 0).unwrap();
        assert_cached(cache, part(grown, 30, 4));
    });
}

#[test]
fn an_arena_that_is_committed_in_steps_can_be_remapped() {
    let protect = |range: AddrRange, protection| {
        // SAFETY: the pages are ours, and no reference points into them.
        assert_eq!(unsafe { libc::mprotect(range.start() as _, range.len(), protection) }, 0);
    };
    let commit = |range| {
        protect(range, libc::PROT_READ | libc::PROT_WRITE);
        touch(range);
    };
    under_each_set(|cache| {
        for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
            for protection in [libc::PROT_NONE, libc::PROT_READ] {
                let arena = anonymous(12);
                protect(arena, protection);
                let steps = order.map(|step| part(arena, 4 * step, 4));
                for step in steps {
                    commit(step);
                    assert_cached(cache, steps[0]);
                }
                remap(arena, 4 * arena.len(), MREMAP_MAYMOVE, 0).unwrap();
            }
        }
        // A guard page has come between two parts, and goes again.
        let arena = anonymous(3);
        touch(arena);
        protect(part(arena, 1, 1), libc::PROT_NONE);
        assert_cached(cache, part(arena, 0, 1));
        commit(arena);
        remap(arena, 4 * arena.len(), MREMAP_MAYMOVE, 0).unwrap();
    });
}

#[test]
fn a_partly_cached_block_can_be_reallocated() {
    under_each_set(|cache| {
        // From the heap to a mapping of its own, which then moves, and back.
        let mut block = vec![7_u8; 20_000];
        for len in [100_000, 1 << 20, 40 << 20, 80 << 20, 1 << 20, 20_000, 100_000] {
            assert_cached(cache, AddrRange::of(&block[9000..18_000]));
            block.truncate(20_000);
            block.shrink_to(len);
            block.reserve_exact(len - block.len());
            assert!(block[..9000].iter().chain(&block[18_000..]).all(|&byte| byte == 7));
        }
    });
}

#[test]
fn transparent_huge_pages_are_cached_and_stay_fresh() {
    under_each_set(|cache| {
        let Some(range) = transparent() else { return };
        advise(range, libc::MADV_HUGEPAGE).unwrap();
        for _ in 0..3 {
            testkit::eventually("a huge page is given", || {
                discard(range);
                touch(part(range, 0, 1));
                has_huge_pages()
            });
            assert_cached(cache, part(range, 7, 2));
            discard(part(range, 8, 1));
            assert_cached(cache, part(range, 7, 2));
        }
    });
}

#[test]
fn hugetlb_pages_are_cached_and_stay_fresh() {
    under_each_set(|cache| {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;
        // A pinned page outlives its mapping, so there must be one to spare.
        let Ok(spare) = try_map(0, 2 * HUGE_PAGE, flags, -1) else {
            return testkit::skip("it needs two free huge pages");
        };
        unmap(spare);
        let range = try_map(0, HUGE_PAGE, flags, -1).unwrap();
        assert_cached(cache, part(range, 7, 2));
        try_map(range.start(), HUGE_PAGE, flags | libc::MAP_FIXED, -1).unwrap();
        assert_cached(cache, part(range, 7, 2));
        cache.flush().unwrap();
    });
}

#[test]
fn memory_of_another_userfaultfd_is_cached_only_on_the_word_of_the_hooks() {
    with_pins(|| {
        for (set, is_cached) in SETS.into_iter().zip([false, true, false]) {
            testkit::in_fork(|| {
                let (cache, range) = (open(Uring::new().unwrap(), set), anonymous(2));
                register_elsewhere(range).unwrap();
                let handle = cache.acquire_addr(range.start(), range.len(), Access::LOCAL_WRITE);
                let why = handle.unwrap().uncached().map(|why| why.detail());
                let refusal = (!is_cached).then_some("another userfaultfd owns the mapping");
                assert_eq!(why, refusal, "{set}");
                discard(range);
                assert_fresh(&cache, range);
            });
        }
    });
}

#[test]
fn an_ordinary_users_cache_works_on_in_a_child_and_in_its_parent() {
    under_each_set(|cache| {
        testkit::drop_privileges(1 << 20);
        let range = anonymous(2);
        let survives_a_discard = || {
            assert_cached(cache, range);
            discard(range);
            assert_cached(cache, range);
        };
        survives_a_discard();
        testkit::in_fork(survives_a_discard);
        survives_a_discard();
    });
}

#[test]
fn closing_every_descriptor_leaves_nothing_stale() {
    with_pins(|| {
        for set in SETS {
            testkit::in_fork(|| {
                let uring = Uring::new().unwrap();
                let first = std::os::fd::IntoRawFd::into_raw_fd(std::io::pipe().unwrap().0);
                let (cache, range) = (open(uring, set), anonymous(2));
                assert_cached(&cache, range);
                // SAFETY: only the monitor has descriptors from here up, and it must bear this.
                unsafe { libc::syscall(libc::SYS_close_range, first, 1000, 0) };
                for _ in 0..3 {
                    map_over(range);
                    assert_fresh(&cache, range);
                }
                let is_cached =
                    cache.counters().uncached(mrcache::UncachedReason::Unwatchable) == 0;
                assert_eq!(is_cached, set == "monitors=memhooks+uffd", "{set}");
            });
        }
    });
}

/// Caches each buffer as it is made, and then finds them all again. A ring has too few slots for them.
fn caches_100_000(set: &str, mut make: impl FnMut(usize) -> AddrRange) {
    let cache = open(Numbering::default(), &format!("{set},max_entries=inf,max_bytes=inf"));
    let acquire = |buffer: &AddrRange| {
        drop(cache.acquire_addr(buffer.start(), buffer.len(), Access::LOCAL_WRITE).unwrap());
    };
    let mut buffers = Vec::with_capacity(100_000);
    buffers.extend((0..100_000).map(&mut make).inspect(acquire));
    buffers.iter().for_each(acquire);
    let counters = cache.counters();
    assert_eq!((counters.registrations, counters.hits), (100_000, 100_000), "{counters:?}");
    assert!(mappings_in(AddrRange::ALL).len() < DEFAULT_MAP_LIMIT);
}

#[test]
fn a_hundred_thousand_buffers_in_one_mapping_leave_it_whole() {
    monitored(|| {
        let pool = anonymous(200_000);
        caches_100_000("monitors=uffd", |index| part(pool, 2 * index, 1));
        assert_eq!(mappings_in(pool), [pool]);
    });
}

#[test]
fn a_hundred_thousand_buffers_from_a_growing_heap_are_cached() {
    monitored(|| {
        caches_100_000("strict=on", |_| {
            // SAFETY: a plain allocation, which is never freed.
            AddrRange::saturating(unsafe { libc::malloc(page_size()) } as usize, 8)
        });
    });
}

#[test]
fn a_hundred_thousand_mappings_that_cannot_merge_are_cached_beside_the_hooks() {
    monitored(|| {
        if !has_default_map_limit() {
            return;
        }
        caches_100_000("monitors=memhooks+uffd", |_| unmergeable_page());
    });
}
