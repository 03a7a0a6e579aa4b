//! Every call under one lock of the caller's, as under Python's. Other threads want that lock inside
//! a fork's handler, the dynamic loader and a subscriber, and load and unload a library meanwhile.

use super::allocating::Block;
use super::pace::{Length, drive};
use super::{check, give_up, open};
use crate::child::fork;
use crate::outcome::{Attempt, Setback, require};
use crate::route::Route;
use crate::span::Span;
use crate::{MonitorSet, UringJudge};
use fastrand::Rng;
use mrcache::monitor::{subscribe, wait_for_delivery};
use mrcache::{Access, AcquireOptions, AddrRange, Cache};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use testkit::Pages;
use uring_reg::Uring;

const THREADS: usize = 6;
/// Blocks go up to 512 KiB.
const BITS: u32 = 19;

static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

static FORKS: AtomicU64 = AtomicU64::new(0);
static LOADS: AtomicU64 = AtomicU64::new(0);
static LISTINGS: AtomicU64 = AtomicU64::new(0);
static CALLBACKS: AtomicU64 = AtomicU64::new(0);

extern "C" fn lock() {
    // SAFETY: only libc touches the mutex.
    unsafe { libc::pthread_mutex_lock(&raw mut LOCK) };
}

extern "C" fn unlock() {
    // SAFETY: as above, and the caller has it.
    unsafe { libc::pthread_mutex_unlock(&raw mut LOCK) };
}

fn locked<T>(body: impl FnOnce() -> T) -> T {
    lock();
    let result = body();
    unlock();
    result
}

pub(super) fn run(set: &MonitorSet, length: Length) -> Attempt<String> {
    // SAFETY: the handlers are safe functions.
    unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
    let cache = &Arc::new(open::<UringJudge>(set.options)?.1);
    let rounds = drive(THREADS, length, 1, |mut rng| {
        let (mut block, pages) = (Block::new(&mut rng, BITS), Pages::new(4));
        move || match rng.u32(..100) {
            0..6 => beside_the_lock(set, cache, &mut rng, &pages),
            _ => locked(|| under_the_lock(cache, &mut rng, &mut block, &pages)),
        }
    });
    let counts @ [forks, loads, listings, callbacks, hits] = [
        FORKS.load(Relaxed),
        LOADS.load(Relaxed),
        LISTINGS.load(Relaxed),
        CALLBACKS.load(Relaxed),
        cache.counters().hits,
    ];
    let text = format!(
        "{rounds} rounds, {forks} forks, {loads} loads, {listings} listings, {callbacks} callbacks, {hits} hits"
    );
    require(!counts.contains(&0), &format!("everything happens: {text}"))?;
    Ok(text)
}

fn request(cache: &Cache<Uring>, pages: &Pages) -> Attempt<()> {
    Span { addr: pages.addr, len: pages.len }
        .with_bytes(|bytes| check(&UringJudge, cache, bytes))
        .map(drop)
}

fn under_the_lock(
    cache: &Cache<Uring>,
    rng: &mut Rng,
    block: &mut Block,
    pages: &Pages,
) -> Attempt<()> {
    match rng.u32(..100) {
        0 => cache.flush()?,
        1 => cache.reclaim()?,
        2 => _ = cache.evict()?,
        3 => _ = (cache.counters(), cache.monitors().count()),
        4..6 => cache.invalidate(AddrRange::saturating(pages.addr, 1)),
        6..10 => _ = cache.find(pages.addr, 1, Access::LOCAL_WRITE, AcquireOptions::new())?,
        10..20 => pages.discard(rng.usize(..4), 1),
        20..30 => pages.replace(rng.usize(..4), 1),
        30..40 => *block = Block::new(rng, BITS),
        40..70 => request(cache, pages)?,
        _ => drop(check(&UringJudge, cache, block.bytes())?),
    }
    Ok(())
}

fn beside_the_lock(
    set: &MonitorSet,
    cache: &Arc<Cache<Uring>>,
    rng: &mut Rng,
    pages: &Pages,
) -> Attempt<()> {
    /// A load that waits for a listing keeps glibc from starting threads. If that listing waits for
    /// the lock, then no thread can be started under it, by the program or by the library.
    static LOADER: Mutex<()> = Mutex::new(());
    match rng.u32(..10) {
        0 => {
            FORKS.fetch_add(1, Relaxed);
            let in_child = || {
                request(cache, pages)?;
                pages.discard(0, 1);
                request(cache, pages)
            };
            fork(Route::Libc, || locked(in_child))?.wait()
        }
        1 => match open::<UringJudge>(set.options) {
            // The lock limit, which an ordinary user's processes share, also covers rings.
            Err(Setback::Skip(why)) if why.contains("ulimit -l") => Ok(()),
            opened => opened.and_then(|(_, other)| locked(|| request(&other, pages))),
        },
        2..4 => {
            let theirs = cache.clone();
            let callback = move |_| {
                CALLBACKS.fetch_add(1, Relaxed);
                locked(|| request(&theirs, &Pages::new(1))).unwrap_or_else(|it| give_up(it));
            };
            let range = AddrRange::saturating(pages.addr, 1);
            let _subscription = subscribe(range, callback)?;
            mrcache::monitor::manual::report(range);
            Ok(wait_for_delivery()?)
        }
        4..7 => {
            let _alone = LOADER.lock();
            LOADS.fetch_add(1, Relaxed);
            // SAFETY: it is a part of glibc, which nothing else here uses.
            let is_done = unsafe {
                let library = libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW);
                !library.is_null() && libc::dlclose(library) == 0
            };
            require(is_done, "a library loads and unloads")
        }
        _ => {
            extern "C" fn visit(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
                locked(|| LISTINGS.fetch_add(1, Relaxed));
                1
            }
            let _alone = LOADER.lock();
            // SAFETY: the callback uses none of its arguments.
            unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) };
            Ok(())
        }
    }
}
