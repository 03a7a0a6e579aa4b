//! Limits bound what is kept, not what is served.

mod recorder;

use mrcache::{Access, Cache, Config, ErrorKind, RegistrarError, UncachedReason};
use recorder::{key, open, page, pages, take};
use std::sync::atomic::Ordering::SeqCst;
use testkit::{drop_privileges, isolated, page_size};

#[test]
fn no_more_than_the_limits_stays_pinned() {
    for (options, most) in
        [("max_entries=100".into(), 100), (format!("max_bytes={}", 40 * page_size()), 20)]
    {
        let (cache, probe) = open(&format!("background=off,{options}"));
        for index in 0..1000 {
            assert_eq!(take(&cache, pages(2 * index, 2)).uncached(), None);
            assert!(probe.live() <= most);
        }
        let counters = cache.counters();
        assert!(probe.live() >= most * 9 / 10);
        assert_eq!(counters.evictions + counters.registrations, 1000);
        assert_eq!(counters.pinned_bytes as usize, probe.live_bytes());
    }
}

#[test]
fn an_entry_in_use_outlasts_a_stream_of_others() {
    let (cache, _) = open("max_entries=8");
    let (hot, held) = (key(&cache, pages(0, 1)), take(&cache, pages(1, 1)));
    for index in 2..200 {
        assert_eq!(key(&cache, pages(0, 1)), hot);
        key(&cache, pages(index, 1));
    }
    assert!(!held.is_retired());
}

#[test]
fn what_cannot_be_kept_is_shared_while_held_and_gone_at_its_last_release() {
    for options in ["max_entries=0", "max_bytes=0", "max_bytes=1"] {
        let (cache, probe) = open(options);
        let handles = [pages(0, 8), pages(2, 1), pages(0, 8)].map(|range| take(&cache, range));
        assert!(handles.iter().all(|handle| *handle.key() == 1));
        assert_eq!(handles[0].uncached().unwrap().reason(), UncachedReason::OverLimit);
        let [first, second, third] = handles;
        drop((second, third));
        assert_eq!(probe.live(), 1);
        first.revoke().unwrap();
        assert_eq!((probe.live(), cache.counters().uncached(UncachedReason::OverLimit)), (0, 1));
    }
}

#[test]
fn a_full_registrar_is_relieved_by_eviction_until_all_is_held() {
    isolated(|| {
        let (cache, probe) = open("");
        probe.get().slots = Some(200);
        let mut held: Vec<_> = (0..199).map(|index| take(&cache, pages(index, 1))).collect();
        for index in 200..300 {
            assert_eq!(take(&cache, pages(index, 1)).uncached(), None);
        }
        held.push(take(&cache, pages(299, 1)));
        let error = cache.acquire_addr(page(500), 1, Access::LOCAL_READ).unwrap_err();
        assert_eq!((error.kind(), error.errno()), (ErrorKind::RegistrarFull, Some(libc::ENOSPC)));
        assert!(error.to_string().contains("no slot is free"), "{error}");
        held.pop();
        key(&cache, pages(500, 1));
    });
}

#[test]
fn a_registrar_out_of_memory_takes_from_other_caches() {
    isolated(|| {
        let ((idle, idle_probe), (cache, probe)) = (open(""), open(""));
        (0..50).for_each(|index| _ = key(&idle, pages(index, 1)));
        let others = idle_probe.clone();
        probe.on_register(move |_| match others.live() {
            ..=30 => Ok(()),
            _ => Err(RegistrarError::new(libc::ENOMEM, "")),
        });
        key(&cache, pages(0, 1));
        assert!((1..=30).contains(&idle_probe.live()));
    });
}

#[test]
fn caches_share_half_of_a_lock_limit_by_default() {
    isolated(|| {
        drop_privileges(64 * page_size() as u64);
        assert_eq!(mrcache::lock_limit(), Some(64 * page_size()));
        let config = Config::default().with_monitors("manual").unwrap();
        let probes = [recorder::Probe::default(), recorder::Probe::default()];
        let caches =
            probes.each_ref().map(|probe| Cache::new(probe.recorder(), config.clone()).unwrap());
        for cache in &caches {
            for index in 0..100 {
                assert_eq!(take(cache, pages(index, 1)).uncached(), None);
                assert!(probes[0].live() + probes[1].live() <= 32);
            }
        }
        assert!(probes.iter().all(|probe| probe.live() >= 14));
    });
}

#[test]
fn room_is_made_for_a_request_that_replaces_most_entries() {
    let (cache, _) = open(&format!("max_bytes={}", 64 * page_size()));
    (0..60).chain(100..104).for_each(|index| _ = key(&cache, pages(index, 1)));
    assert_eq!(take(&cache, pages(0, 61)).uncached(), None);
}

#[test]
fn two_caches_cannot_both_take_the_shared_room() {
    isolated(|| {
        drop_privileges(512 * page_size() as u64);
        let config = Config::default().with_options("monitors=manual,background=off").unwrap();
        let probes = [recorder::Probe::default(), recorder::Probe::default()];
        let caches =
            probes.each_ref().map(|probe| Cache::new(probe.recorder(), config.clone()).unwrap());
        for _ in 0..300 {
            let ready = &std::sync::atomic::AtomicUsize::new(0);
            let miss = |cache| {
                ready.fetch_add(1, SeqCst);
                while ready.load(SeqCst) < 2 {
                    std::thread::yield_now();
                }
                key(cache, pages(1, 256))
            };
            std::thread::scope(|scope| {
                caches.iter().for_each(|cache| _ = scope.spawn(move || miss(cache)))
            });
            assert!(probes[0].live() + probes[1].live() <= 1);
            caches.iter().for_each(|cache| cache.flush().unwrap());
        }
    });
}

#[test]
fn a_cache_without_a_thread_gives_up_shared_room_though_it_only_hits() {
    isolated(|| {
        drop_privileges(128 * page_size() as u64);
        let config = Config::default().with_options("monitors=manual,background=off").unwrap();
        let probes = [recorder::Probe::default(), recorder::Probe::default()];
        let [hog, late] =
            probes.each_ref().map(|probe| Cache::new(probe.recorder(), config.clone()).unwrap());
        (0..64).for_each(|index| _ = key(&hog, pages(index, 1)));
        for _ in 0..10 {
            key(&late, pages(0, 16));
            (0..2000).for_each(|_| _ = key(&hog, pages(0, 1)));
        }
        assert!(late.counters().misses <= 3 && probes[1].live() == 1);
        assert!((32..=48).contains(&probes[0].live()));
    });
}

/// The registrar does as libibverbs does after `ibv_fork_init`.
#[test]
fn idle_entries_leave_the_program_mappings_of_its_own() {
    fn advise(request: &mrcache::Request, advice: libc::c_int) -> Result<(), RegistrarError> {
        let range = request.range();
        // SAFETY: the advice changes only what a fork copies.
        match unsafe { libc::madvise(range.start() as _, range.len(), advice) } {
            0 => Ok(()),
            _ => Err(RegistrarError::new(libc::EIO, "the process has no mapping left")),
        }
    }
    isolated(|| {
        let text = |path| std::fs::read_to_string(path).unwrap();
        let most: usize = text("/proc/sys/vm/max_map_count").trim().parse().unwrap();
        let (buffers, (cache, probe)) = (most * 5 / 8, open("max_entries=inf"));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is new.
        let area = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                2 * buffers * page_size(),
                libc::PROT_READ,
                flags,
                -1,
                0,
            )
        };
        probe.on_register(|request| advise(request, libc::MADV_DONTFORK));
        probe.on_deregister(|request| advise(request, libc::MADV_DOFORK));
        for index in 0..buffers {
            key(
                &cache,
                mrcache::AddrRange::saturating(
                    area as usize + 2 * index * page_size(),
                    page_size(),
                ),
            );
        }
        let used = text("/proc/self/maps").lines().count();
        assert!((most * 2 / 5..most * 2 / 3).contains(&used), "{used} of {most}");
    });
}
