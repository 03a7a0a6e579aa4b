//! What requests cost when threads share buffers, registrars are slow, and caches are neighbours.

mod recorder;

use mrcache::{Access, AcquireOptions, AddrRange, Cache, Capabilities, ErrorKind, RegistrarError};
use recorder::{Recorder, key, open, open_declaring, page, pages, take};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;
use testkit::{isolated, page_size};

/// Runs `body` on several threads that start together.
fn together<T: Send>(threads: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, body) = (&Barrier::new(threads), &body);
    thread::scope(|scope| {
        let spawn = |index| scope.spawn(move || (start.wait(), body(index)).1);
        let threads: Vec<_> = (0..threads).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn slowly(_: &mrcache::Request) -> Result<(), RegistrarError> {
    thread::sleep(Duration::from_millis(20));
    Ok(())
}

#[test]
fn threads_that_miss_on_one_buffer_share_its_registration() {
    for options in ["", "max_entries=0", "max_bytes=4K"] {
        let (cache, probe) = open(options);
        probe.on_register(slowly);
        let handles = together(8, |_| take(&cache, pages(0, 64)));
        assert!(handles.iter().all(|handle| *handle.key() == 1), "{options}");
        assert_eq!((cache.counters().misses, cache.counters().hits), (1, 7));
    }
}

#[test]
fn when_a_shared_registration_fails_another_thread_makes_it() {
    let (cache, probe) = open("");
    let calls = AtomicUsize::new(0);
    probe.on_register(move |request| match calls.fetch_add(1, SeqCst) {
        0 => slowly(request).and(Err(RegistrarError::new(libc::EIO, ""))),
        _ => slowly(request),
    });
    let keys = together(6, |_| {
        cache.acquire_addr(page(0), page_size(), Access::LOCAL_READ).ok().map(|it| *it.key())
    });
    assert_eq!(keys.into_iter().flatten().collect::<Vec<_>>(), [1; 5]);
    assert_eq!(
        (cache.counters().registrations, cache.counters().pinned_bytes),
        (1, page_size() as u64)
    );
}

#[test]
fn the_wait_for_another_threads_registration_closes_no_cycle() {
    isolated(|| {
        let (cache, probe) = open("");
        let (cache, both_inside) = (Arc::new(cache), Barrier::new(2));
        let (weak, calls) = (Arc::downgrade(&cache), AtomicUsize::new(0));
        // Each of the first two registrations asks for its own buffer, and then for the other's.
        probe.on_register(move |request| {
            if calls.fetch_add(1, SeqCst) < 2 {
                both_inside.wait();
                let own = (request.range().start() - page(0)) / page_size();
                [own, 1 - own]
                    .into_iter()
                    .for_each(|at| _ = key(&weak.upgrade().unwrap(), pages(at, 1)));
            }
            Ok(())
        });
        assert_eq!(together(2, |index| take(&cache, pages(index, 1)).uncached()), [None; 2]);
    });
}

#[test]
fn a_growing_vector_leaves_no_trail_of_pins() {
    for options in ["", "background=off"] {
        let (cache, _) = open(options);
        for len in (1..=1024).map(|step| step << 16) {
            key(&cache, AddrRange::new(page(0), len).unwrap());
        }
        assert!(cache.counters().peak_pinned_bytes <= 3 * (64 << 20), "{:?}", cache.counters());
    }
}

#[test]
fn what_is_pinned_and_idle_stays_near_the_limit_however_slow_the_registrar() {
    const THREADS: usize = 6;
    for frees in [false, true] {
        let (cache, probe) = open(&format!("max_bytes={}", 64 * page_size()));
        let driver = Mutex::new(());
        probe.on_deregister(move |_| {
            let _one_at_a_time = driver.lock().unwrap();
            thread::sleep(Duration::from_micros(300));
            Ok(())
        });
        together(THREADS, |thread| {
            for index in 0..100 {
                let buffer = pages((thread * 100 + index) * 8, 8);
                key(&cache, buffer);
                frees.then(|| cache.invalidate(buffer));
            }
        });
        let peak = cache.counters().peak_pinned_bytes as usize / page_size();
        assert!(peak <= 64 + THREADS * 8, "{peak} pages");
    }
}

/// Counts the deregistrations that the calling thread makes.
fn count_ours(probe: &recorder::Probe) -> Arc<AtomicUsize> {
    let (count, ours) = (Arc::new(AtomicUsize::new(0)), thread::current().id());
    let counter = count.clone();
    probe.on_deregister(move |_| {
        counter.fetch_add(usize::from(thread::current().id() == ours), SeqCst);
        Ok(())
    });
    count
}

#[test]
fn one_request_pays_a_bounded_share_of_a_backlog() {
    for options in ["", "background=off", "max_entries=5000", "max_entries=5000,background=off"] {
        let (cache, probe) = open(options);
        let ours = count_ours(&probe);
        (0..5000).for_each(|index| _ = key(&cache, pages(index, 1)));
        cache.invalidate(pages(0, 5000));
        key(&cache, pages(6000, 1));
        assert!(ours.load(SeqCst) <= 40, "{options}: {ours:?}");
    }
}

#[test]
fn a_miss_helps_the_background_thread_with_no_entry_that_is_much_longer() {
    const LARGE: usize = 1 << 14;
    let (cache, probe) = open("max_bytes=inf");
    let (count, ours) = (Arc::new(AtomicUsize::new(0)), thread::current().id());
    let (counter, gate) = (count.clone(), Arc::new(Mutex::new(())));
    let (their_gate, shut) = (gate.clone(), gate.lock().unwrap());
    probe.on_deregister(move |_| {
        match thread::current().id() == ours {
            true => _ = counter.fetch_add(1, SeqCst),
            false => drop(their_gate.lock()),
        }
        Ok(())
    });
    (0..3).for_each(|index| _ = key(&cache, pages(index * LARGE, LARGE)));
    cache.invalidate(pages(0, 3 * LARGE));
    key(&cache, pages(0, 1));
    drop(cache.acquire_with(page(1), 1, Access::LOCAL_READ, AcquireOptions::new().uncached()));
    assert_eq!(count.swap(0, SeqCst), 1, "only the uncached request's own");
    key(&cache, pages(LARGE, LARGE / 16));
    assert!(count.load(SeqCst) >= 2);
    drop(shut);
}

#[test]
fn a_registrar_that_is_out_of_its_own_slots_leaves_other_caches_alone() {
    isolated(|| {
        for (errno, most) in [(libc::ENOSPC, 0), (libc::ENOMEM, 0), (libc::ENOMEM, 8)] {
            let device = Capabilities::new().most_registrations(most);
            let (neighbour, _) = open("");
            let (cache, probe) = open_declaring(device, "max_entries=inf");
            (0..100).for_each(|index| _ = key(&neighbour, pages(index, 1)));
            let own = probe.clone();
            probe.on_register(move |_| {
                if own.live() < 8 { Ok(()) } else { Err(RegistrarError::new(errno, "")) }
            });
            (0..100).for_each(|index| _ = key(&cache, pages(index, 1)));
            if errno == libc::ENOSPC || most > 0 {
                let _held: Vec<_> = (200..208).map(|index| take(&cache, pages(index, 1))).collect();
                let error = cache.acquire_addr(page(300), 1, Access::LOCAL_READ).unwrap_err();
                assert_eq!(error.errno(), Some(errno));
                assert!(errno == libc::ENOMEM || error.kind() == ErrorKind::RegistrarFull);
            }
            assert_eq!(neighbour.counters().evictions, 0);
        }
    });
}

#[test]
fn rounding_to_pages_fails_no_request_that_the_device_takes() {
    for errno in [libc::EINVAL, libc::ENOMEM, libc::E2BIG] {
        isolated(|| {
            let (cache, probe) = open("");
            let largest = 16 * page_size();
            probe.on_register(move |request| match request.range().len() <= largest {
                true => Ok(()),
                false => Err(RegistrarError::new(errno, "")),
            });
            let chunk = AddrRange::new(page(0) + 16, largest).unwrap();
            assert_eq!([key(&cache, chunk), key(&cache, chunk), cache.counters().misses], [1; 3]);
        });
    }
}

/// Counts the calls of `membarrier` that a thread makes from now on, and lets none happen.
#[cfg(target_arch = "x86_64")]
fn count_barriers() -> &'static AtomicUsize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int, _: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        COUNT.fetch_add(1, SeqCst);
        context.uc_mcontext.gregs[libc::REG_RAX as usize] = 0;
    }
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_membarrier as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_TRAP),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
    // SAFETY: the handler has the type that its flag asks for, and the kernel copies the filter.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (count as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut());
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
    &COUNT
}

#[test]
#[cfg(target_arch = "x86_64")]
fn steady_eviction_makes_at_most_one_barrier_for_sixteen_evictions() {
    /// Has another thread hit between any two buffers, so that its seat stays awake.
    fn evict_in_company(cache: &Cache<Recorder>, uses: usize, buffers: usize) {
        let (turn, mut rng) = (Barrier::new(2), fastrand::Rng::with_seed(1));
        thread::scope(|scope| {
            scope.spawn(|| (0..2000).for_each(|_| _ = (key(cache, pages(0, 1)), turn.wait())));
            for step in 1..=2000 {
                let index =
                    if buffers < step && step < 2000 { rng.usize(1..=buffers) } else { step };
                (0..uses).for_each(|_| _ = key(cache, pages(index, 1)));
                turn.wait();
            }
        });
    }
    isolated(|| {
        let limits = [4, 16, 100, 1000]
            .map(|most| [(most, 1, 2000), (most, 2, 2000), (most, 40, 2000), (most, 40, 2 * most)]);
        let caches = limits
            .as_flattened()
            .iter()
            .map(|it| (open(&format!("background=off,max_entries={}", it.0)).0, it));
        let (caches, barriers) = (caches.collect::<Vec<_>>(), count_barriers());
        let mut total = 0;
        for (cache, (most, uses, buffers)) in &caches {
            evict_in_company(cache, *uses, *buffers);
            let (barriers, evictions) =
                (barriers.swap(0, SeqCst), cache.counters().evictions as usize);
            assert!(
                barriers * 16 <= evictions,
                "{barriers} for {evictions} at {most}, used {uses} times"
            );
            total += barriers;
            testkit::eventually("a hit on the last buffer is quick again", || {
                let attempt =
                    cache.quick_hit(page(2000), 1, Access::LOCAL_WRITE, &AcquireOptions::new());
                attempt
                    .map_err(|it| {
                        drop(cache.go_on(
                            page(2000),
                            1,
                            Access::LOCAL_WRITE,
                            &AcquireOptions::new(),
                            it,
                        ))
                    })
                    .is_ok()
            });
        }
        assert!(total > 0, "a barrier is noticed");
    });
}

#[test]
fn a_small_request_does_not_wait_for_a_large_registration_around_it() {
    isolated(|| {
        let ((cache, probe), turn) = (open(""), Arc::new(Barrier::new(2)));
        let theirs = turn.clone();
        probe.on_register(move |request| {
            (request.range() == pages(0, 1 << 16)).then(|| (theirs.wait(), theirs.wait()));
            Ok(())
        });
        thread::scope(|scope| {
            scope.spawn(|| key(&cache, pages(0, 1 << 16)));
            turn.wait();
            assert_eq!(take(&cache, pages(1, 1)).uncached(), None);
            turn.wait();
        });
    });
}

#[test]
fn beside_a_background_thread_the_release_of_a_cached_handle_never_deregisters() {
    isolated(|| {
        let (cache, probe) = open(&format!("max_bytes={}", 8 * page_size()));
        let held: Vec<_> = (0..400).map(|index| take(&cache, pages(4 * index, 4))).collect();
        let ours = count_ours(&probe);
        cache.invalidate(pages(0, 800));
        drop(held);
        testkit::eventually("the cache is within its limit", || probe.live() <= 2);
        assert_eq!(ours.load(SeqCst), 0);
    });
}

#[test]
fn of_many_nested_held_ranges_only_the_widest_few_stay_in_the_table() {
    let (cache, _) = open("");
    let held: Vec<_> = (1..=100).map(|len| take(&cache, pages(100 - len, len))).collect();
    assert_eq!(held.iter().filter(|handle| !handle.is_retired()).count(), 3);
}
