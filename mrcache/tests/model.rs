//! Random operations against a plain model: a registration is fresh if it is younger than the
//! last change to each of its pages.

mod recorder;

use mrcache::{Access, AcquireOptions, AddrRange, ErrorKind, Handle, RegistrarError};
use recorder::{Recorder, open};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use testkit::{Pages, isolated, page_size};

/// Enough to cross several leaves of the table.
const PAGES: usize = 1500;
const RIGHTS: [Access; 4] =
    [Access::LOCAL_READ, Access::LOCAL_WRITE, Access::REMOTE_READ, Access::REMOTE_WRITE];

fn remote(access: Access) -> u32 {
    access.bits() & !Access::LOCAL_WRITE.bits()
}

fn run(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let max_entries = [0, 3, 40, 100_000][rng.usize(..4)];
    let max_bytes = [64, 700, 1 << 30][rng.usize(..3)] * page_size();
    let rights_nest = rng.bool();
    let options = format!(
        "monitors=auto,max_entries={max_entries},max_bytes={max_bytes},background={},rights={}",
        rng.bool(),
        if rights_nest { "any" } else { "exact" }
    );
    let (cache, probe) = open(&options);
    probe.get().slots = rng.bool().then_some(30);
    let next_errno = Arc::new(AtomicI32::new(0));
    let errno = next_errno.clone();
    probe.on_register(move |_| match errno.swap(0, SeqCst) {
        0 => Ok(()),
        errno => Err(RegistrarError::new(errno, "injected")),
    });

    let memory = Pages::new(PAGES);
    let mut changed_after = [0; PAGES];
    // For each page, the remote rights that have been asked for it, if anything has.
    let mut ever_asked = [None::<u32>; PAGES];
    let indices = |range: AddrRange| {
        let pages = range.to_pages();
        (pages.start() - memory.addr) / page_size()..(pages.end() - memory.addr) / page_size()
    };
    let mut held: Vec<Handle<Recorder>> = Vec::new();
    for step in 0..3000 {
        let context = format!("seed {seed}, step {step}");
        let longest =
            [100, 4 * page_size(), 40 * page_size(), 1100 * page_size()][rng.usize(..7) / 2];
        let len = rng.usize(1..=longest);
        let range = AddrRange::new(memory.addr + rng.usize(..=memory.len - len), len).unwrap();
        match rng.usize(..100) {
            0..50 => {
                let access = RIGHTS[rng.usize(..4)];
                let tag = rng.u64(..5) / 4;
                let injected = [libc::EIO, libc::ENOSPC].get(rng.usize(..20)).copied().unwrap_or(0);
                next_errno.store(injected, SeqCst);
                for asked in &mut ever_asked[indices(range)] {
                    *asked.get_or_insert(0) |= remote(access);
                }
                let options = AcquireOptions::new().tag(tag);
                let options = if rng.usize(..20) == 0 { options.uncached() } else { options };
                let result = cache.acquire_with(range.start(), len, access, options);
                next_errno.store(0, SeqCst);
                match result {
                    Ok(handle) => {
                        let request = probe.get().live[handle.key()];
                        assert_eq!(
                            (request.range(), request.access(), request.tag()),
                            (handle.range(), handle.access(), tag),
                            "{context}"
                        );
                        let (given, granted) = (handle.access(), remote(handle.access()));
                        assert!(
                            given == access || rights_nest && given.contains(access),
                            "{context}"
                        );
                        assert!(!access.is_remote() || granted == remote(access), "{context}");
                        assert!(handle.range().contains(range), "{context}");
                        let is_sound = |page: usize| {
                            changed_after[page] < *handle.key()
                                && ever_asked[page].is_some_and(|asked| granted & !asked == 0)
                        };
                        assert!(indices(handle.range()).all(is_sound), "{context}");
                        if handle.uncached().is_none() {
                            let misses = cache.counters().misses;
                            drop(cache.acquire_with(range.start(), len, access, options).unwrap());
                            assert_eq!(cache.counters().misses, misses, "{context}");
                        }
                        held.push(handle);
                    }
                    Err(error) if error.kind() == ErrorKind::RegistrarFull => {
                        let keys: BTreeSet<_> = held.iter().map(Handle::key).collect();
                        assert_eq!(keys.len(), 30, "{context}");
                    }
                    Err(error) => assert_eq!(
                        (error.errno(), injected),
                        (Some(libc::EIO), libc::EIO),
                        "{context}"
                    ),
                }
            }
            50..55 if !held.is_empty() => held.push(held[rng.usize(..held.len())].clone()),
            55..80 => {
                for _ in 0..rng.usize(..5).min(held.len()) {
                    drop(held.swap_remove(rng.usize(..held.len())));
                }
            }
            80..90 => {
                let pages = indices(range);
                [Pages::replace, Pages::discard][rng.usize(..2)](&memory, pages.start, pages.len());
                changed_after[pages].fill(probe.get().made);
            }
            90 => {
                cache.flush().unwrap();
                let keys: BTreeSet<_> = held.iter().map(Handle::key).collect();
                assert!(probe.get().live.keys().eq(keys), "{context}");
            }
            _ => {
                cache.reclaim().unwrap();
                let record = probe.get();
                let idle = record
                    .live
                    .iter()
                    .filter(|(key, _)| held.iter().all(|handle| handle.key() != *key));
                let is_fresh = |(key, request): (&u64, &mrcache::Request)| {
                    indices(request.range()).all(|page| changed_after[page] < *key)
                };
                assert!(
                    idle.clone().all(is_fresh) && idle.clone().count() <= max_entries,
                    "{context}"
                );
                assert!(
                    idle.map(|(_, request)| request.range().len()).sum::<usize>() <= max_bytes,
                    "{context}"
                );
                drop(record);
                assert_eq!(cache.counters().pinned_bytes as usize, probe.live_bytes(), "{context}");
            }
        }
        assert!(held.iter().all(|handle| probe.is_live(*handle.key())), "{context}");
    }
    drop((cache, held));
    assert!(probe.live() == 0 && probe.get().dropped, "seed {seed}");
}

#[test]
fn the_cache_agrees_with_a_plain_model() {
    isolated(|| (0..40).for_each(run));
}

#[test]
fn threads_that_share_entries_never_get_an_old_or_a_dead_one() {
    isolated(|| {
        let (cache, probe) = open("max_entries=8");
        let changed_after = [const { AtomicU64::new(0) }; 64];
        let work = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..20_000 {
                let first = rng.usize(..60);
                if rng.usize(..8) == 0 {
                    let made = probe.get().made;
                    mrcache::monitor::manual::report(recorder::pages(first, 1));
                    changed_after[first].fetch_max(made, SeqCst);
                } else {
                    let oldest = changed_after[first].load(SeqCst);
                    let handle = recorder::take(&cache, recorder::pages(first, rng.usize(1..4)));
                    let handle = if rng.bool() { handle.clone() } else { handle };
                    assert!(*handle.key() > oldest && probe.is_live(*handle.key()));
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
        cache.flush().unwrap();
        let counters = cache.counters();
        assert!(counters.hits > 0 && counters.merges > 0 && counters.evictions > 0, "{counters:?}");
        assert_eq!(probe.live(), 0);
    });
}
