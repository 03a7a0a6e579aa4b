//! A handle keeps its registration, wherever it goes.

mod recorder;

use mrcache::{
    Access, AcquireOptions, AddrRange, Cache, Config, ErrorKind, Handle, Registrar, RegistrarError,
    Request, UncachedReason,
};
use recorder::{Recorder, key, open, page, pages, take};
use std::sync::Arc;
use std::thread;
use testkit::eventually;

#[test]
fn a_handle_is_one_word_and_survives_a_round_trip() {
    assert_eq!(size_of::<Option<Handle<Recorder>>>(), size_of::<usize>());
    let (cache, probe) = open("");
    let words = [0, 1].map(|_| take(&cache, pages(0, 1)).into_raw());
    cache.flush().unwrap();
    for word in words {
        assert!(probe.is_live(1));
        // SAFETY: each word is turned back once.
        assert_eq!(*unsafe { Handle::<Recorder>::from_raw(word) }.key(), 1);
        cache.reclaim().unwrap();
    }
    assert_eq!(probe.live(), 0);
}

#[test]
fn handles_outlive_their_thread_and_their_cache() {
    let (cache, probe) = open("");
    let on_a_thread =
        |_| thread::scope(|scope| scope.spawn(|| take(&cache, pages(0, 4))).join().unwrap());
    let mut handles: Vec<_> = (0..100).map(on_a_thread).collect();
    handles.push(handles[7].clone());
    key(&cache, pages(10, 1));
    assert_eq!(cache.counters().hits, 99);

    drop(cache);
    assert_eq!(probe.live(), 1);
    for handle in handles {
        assert!(probe.is_live(*handle.key()) && !probe.get().dropped);
        thread::spawn(|| drop(handle)).join().unwrap();
    }
    assert!(probe.live() == 0 && probe.get().dropped);
}

#[test]
fn a_clone_keeps_what_the_slot_let_go() {
    let (cache, probe) = open("");
    key(&cache, pages(0, 1));
    let clone = take(&cache, pages(0, 1)).clone();
    cache.flush().unwrap();
    assert!(clone.is_retired() && probe.is_live(1));
    drop(clone);
    eventually("the background thread unpins it", || probe.live() == 0);
}

#[test]
fn canonical_handles_keep_their_entries_whichever_thread_releases_them() {
    const BUFFERS: usize = 1500;
    let (cache, probe) = open("background=off");
    (0..BUFFERS).for_each(|index| _ = key(&cache, pages(index, 1)));
    let passed_on = std::sync::Mutex::new(Vec::new());
    let work = |seed: u64| {
        let (mut rng, mut own) = (fastrand::Rng::with_seed(seed), Vec::new());
        for step in 0..30_000 {
            // One buffer has more holds than a thread can count.
            let range = pages(rng.usize(..BUFFERS) * rng.usize(..2), 1);
            own.push(take(&cache, range).canonical());
            if step % 5000 == 0 {
                cache.invalidate(pages(rng.usize(..BUFFERS), 100));
                cache.reclaim().unwrap();
            }
            if own.len() > 300 {
                let mut handle = own.swap_remove(rng.usize(..300));
                if rng.usize(..500) == 0 {
                    let mut passed_on = passed_on.lock().unwrap();
                    passed_on.insert(0, handle);
                    handle = if passed_on.len() > 5 { passed_on.pop().unwrap() } else { continue };
                }
                assert!(probe.is_live(*handle.key()));
            }
        }
        own
    };
    let mut left: Vec<_> = thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    left.append(&mut passed_on.lock().unwrap());
    cache.flush().unwrap();
    let keys: std::collections::BTreeSet<u64> = left.iter().map(|handle| *handle.key()).collect();
    assert!(probe.get().live.keys().eq(&keys));
    drop(left);
    cache.reclaim().unwrap();
    assert_eq!(probe.live(), 0);
}

#[test]
fn holds_work_when_membarrier_is_denied_from_the_start_or_only_later() {
    testkit::isolated(|| {
        for is_late in [false, true] {
            testkit::in_fork(|| {
                let deny = || testkit::deny(libc::SYS_membarrier, libc::EPERM);
                (!is_late).then(deny);
                let (cache, probe) = open("background=off");
                let is_quick = || {
                    cache
                        .quick_hit(page(0), 1, Access::LOCAL_WRITE, &AcquireOptions::new())
                        .map_err(|attempt| {
                            cache
                                .go_on(
                                    page(0),
                                    1,
                                    Access::LOCAL_WRITE,
                                    &AcquireOptions::new(),
                                    attempt,
                                )
                                .unwrap()
                        })
                        .is_ok()
                };
                for round in 1..=3 {
                    let [miss, hit] = [0, 1].map(|_| take(&cache, pages(0, 1)));
                    assert_eq!(is_quick(), is_late && round == 1, "a quick hit needs membarrier");
                    is_late.then(deny);
                    cache.flush().unwrap();
                    drop(miss);
                    assert!(*hit.key() == round && probe.is_live(round));
                    drop(hit);
                    assert_eq!(probe.live(), 0);
                }
            });
        }
    });
}

#[test]
fn releasing_a_retired_entry_from_a_slot_wakes_the_reclaimer() {
    let (cache, probe) = open("");
    key(&cache, pages(0, 1));
    let hit = take(&cache, pages(0, 1));
    cache.invalidate(pages(0, 1));
    eventually("the registrar hears of it while it is held", || probe.get().retired == [1]);
    cache.reclaim().unwrap();
    assert!(probe.is_live(1));
    drop(hit);
    eventually("the background thread unpins it", || probe.live() == 0);
    assert_eq!(probe.get().retired, [1]);
}

#[test]
fn a_million_handles_can_be_held() {
    let (cache, probe) = open("");
    let handles: Vec<_> =
        (0..1_000_000).map(|index| take(&cache, pages(index % 1000, 1))).collect();
    cache.flush().unwrap();
    assert_eq!(probe.live(), 1000);
    drop(handles);
    cache.reclaim().unwrap();
    assert_eq!(probe.live(), 0);
}

#[test]
fn an_uncached_registration_is_exact_and_ends_with_its_handle() {
    let (cache, probe) = open("");
    key(&cache, pages(0, 1));
    let exact = || {
        cache
            .acquire_with(page(0) + 5, 10, Access::LOCAL_WRITE, AcquireOptions::new().uncached())
            .unwrap()
    };
    let handle = exact();
    assert_eq!(handle.range(), AddrRange::new(page(0) + 5, 10).unwrap());
    assert_eq!(handle.uncached().unwrap().reason(), UncachedReason::Requested);
    assert_eq!(handle.clone().revoke().unwrap_err().kind(), ErrorKind::StillHeld);
    assert_eq!(probe.live(), 2);
    handle.revoke().unwrap();
    drop(exact());
    assert_eq!(probe.live(), 1);

    probe.on_deregister(|_| Err(RegistrarError::new(libc::EBUSY, "a window is bound")));
    assert_eq!(exact().revoke().unwrap_err().errno(), Some(libc::EBUSY));
    assert_eq!(take(&cache, pages(0, 1)).revoke().unwrap_err().kind(), ErrorKind::StillHeld);
    let counters = cache.counters();
    assert_eq!(
        (counters.uncached(UncachedReason::Requested), counters.failed_deregistrations),
        (3, 1)
    );
}

#[test]
fn large_and_overaligned_keys_are_kept_whole_and_dropped_once() {
    #[repr(align(64))]
    struct Large([usize; 9], #[expect(dead_code)] Arc<()>);
    struct Boxing(Arc<()>);
    impl Registrar for Boxing {
        type Key = Large;
        fn register(&self, request: &Request) -> Result<Large, RegistrarError> {
            Ok(Large([request.range().start(); 9], self.0.clone()))
        }
        fn deregister(&self, _: Large) -> Result<(), RegistrarError> {
            Ok(())
        }
    }
    let alive = Arc::new(());
    let cache =
        Cache::new(Boxing(alive.clone()), Config::default().with_monitors("manual").unwrap())
            .unwrap();
    let handle = cache.acquire_addr(page(0), 1, Access::LOCAL_READ).unwrap();
    assert!(std::ptr::from_ref(handle.key()).is_aligned() && handle.key().0 == [page(0); 9]);
    drop((cache, handle));
    assert_eq!(Arc::strong_count(&alive), 1);
}
