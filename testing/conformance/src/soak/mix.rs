//! Everything at once: 64 threads, short-lived threads, handles passed between threads, forks,
//! signals, caches opened and closed, and a registrar that fails.

use super::allocating::Block;
use super::flaky::{FAILURES, Flaky, FlakyJudge, LIVE, OPEN};
use super::gauges::{descriptors, resident_kib};
use super::pace::{Length, drive};
use super::{check, check_held, open};
use crate::MonitorSet;
use crate::allocator::trim;
use crate::child::{fork, threads};
use crate::outcome::{Attempt, Setback, require};
use crate::route::Route;
use crate::span::{ANONYMOUS, Span};
use fastrand::Rng;
use mrcache::{Cache, Handle};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{mem, thread};
use testkit::{Pages, eventually};

const THREADS: usize = 64;
/// Between two of them all threads end, and the process is measured.
const PHASES: u32 = 6;
/// Memory follows the peaks of the load, which in a shorter run are still rising. In a longer
/// one, the second half may add a quarter; a steady leak would soon add as much as the first.
const WARM: u64 = 200_000;
/// On top of that: one new peak can bring in a whole huge page.
const HUGE_PAGE_KIB: u64 = 2048;
/// Closed caches linger while they are in use. Memory follows their peak, so it must come early.
const MOST_CACHES: usize = 6;
/// Blocks go up to 512 KiB.
const BITS: u32 = 19;
const VARIANTS: [&str; 4] = ["", "max_entries=24", "max_bytes=256k", "background=off"];

static SIGNALS: AtomicU64 = AtomicU64::new(0);

/// A handle on its way to another thread, with the memory that it pins.
struct Parcel {
    handle: Handle<Flaky>,
    block: Block,
    registrar: Flaky,
}

struct Mix<'a> {
    set: &'a MonitorSet,
    /// The first lasts for the whole run.
    caches: [Mutex<Arc<Cache<Flaky>>>; 3],
    mailbox: Mutex<Option<Parcel>>,
    forks: AtomicU64,
    reopenings: AtomicU64,
}

pub(super) fn run(set: &MonitorSet, length: Length) -> Attempt<String> {
    // SAFETY: the handler is safe in any thread at any point.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = unmap_in_handler as *const () as usize;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: it only stops malloc from raising its thresholds, which would blur the measurements.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 0)
    };
    let first = || new_cache(set, "").map(Mutex::new);
    let mix = &Mix {
        set,
        caches: [first()?, first()?, first()?],
        mailbox: None.into(),
        forks: 0.into(),
        reopenings: 0.into(),
    };
    let (mut rounds, mut resident, mut open_files) = (0, Vec::new(), Vec::new());
    for _ in 0..PHASES {
        rounds += drive(THREADS, length, PHASES, |mut rng| {
            let (mut block, pages) = (Block::new(&mut rng, BITS), Pages::new(6));
            move || mix.round(&mut rng, &mut block, &pages)
        });
        mix.settle();
        resident.push(resident_kib());
        open_files.push(descriptors());
    }
    let hits = locked(&mix.caches[0]).counters().hits;
    let counts = format!(
        "{rounds} rounds, {} forks, {} signals, {} caches, {} registrar failures, {hits} hits in the \
         lasting cache; resident KiB {resident:?}, descriptors {open_files:?}",
        mix.forks.load(Relaxed),
        SIGNALS.load(Relaxed),
        mix.reopenings.load(Relaxed),
        FAILURES.load(Relaxed),
    );
    let all_happened = [&mix.forks, &SIGNALS, &mix.reopenings, &FAILURES].map(|n| n.load(Relaxed));
    require(hits > 0 && !all_happened.contains(&0), &format!("everything happens: {counts}"))?;
    let (halfway, last) = (resident[resident.len() / 2 - 1], resident[resident.len() - 1]);
    let grew =
        last > HUGE_PAGE_KIB + if rounds < WARM { 2 * halfway } else { halfway + halfway / 4 };
    if grew || open_files.last() > open_files.first() {
        return Err(Setback::Fail(format!("the process grew: {counts}")));
    }
    Ok(counts)
}

impl Mix<'_> {
    fn round(&self, rng: &mut Rng, block: &mut Block, pages: &Pages) -> Attempt<()> {
        let slot = rng.usize(..self.caches.len());
        let cache = locked(&self.caches[slot]).clone();
        let request = |bytes: &mut [u8]| check(&FlakyJudge, &cache, bytes);
        let first = rng.usize(..6);
        let slice =
            Span { addr: pages.addr, len: 0 }.pages(first, rng.usize(1..=(6 - first).min(3)));
        match rng.u32(..1000) {
            0..2 => {
                self.forks.fetch_add(1, Relaxed);
                let child = fork(Route::Libc, || {
                    drop(request(block.bytes())?);
                    drop(slice.with_bytes(request)?);
                    pages.discard(first, 1);
                    slice.with_bytes(request).map(drop)
                });
                child?.wait()?;
            }
            2..14 if slot > 0 && OPEN.load(Relaxed) < MOST_CACHES => {
                // The lock limit, which an ordinary user's processes share, also covers rings.
                let new = match new_cache(self.set, VARIANTS[rng.usize(..VARIANTS.len())]) {
                    Err(Setback::Skip(why)) if why.contains("ulimit -l") => return Ok(()),
                    new => new?,
                };
                let _old = mem::replace(&mut *locked(&self.caches[slot]), new);
                self.reopenings.fetch_add(1, Relaxed);
            }
            14..16 => _ = cache.flush(),
            16..20 => _ = cache.reclaim(),
            20..30 => signal_some_thread(rng),
            30..50 => {
                let outlives_its_thread = thread::scope(|scope| {
                    scope.spawn(|| request(block.bytes())).join().expect("it does not panic")
                })?;
                if let Some(handle) = outlives_its_thread {
                    check_held(&FlakyJudge, cache.registrar(), &handle, block.bytes());
                }
            }
            50..150 => {
                let Some(handle) = request(block.bytes())? else { return Ok(()) };
                let handle = if rng.bool() { handle.clone() } else { handle };
                let block = mem::replace(block, Block::new(rng, BITS));
                let parcel = Parcel { handle, block, registrar: cache.registrar().clone() };
                let received = locked(&self.mailbox).replace(parcel);
                if let Some(Parcel { handle, mut block, registrar }) = received {
                    check_held(&FlakyJudge, &registrar, &handle, block.bytes());
                }
            }
            150..200 => pages.discard(first, 1),
            200..250 => pages.replace(first, 1),
            250..400 => *block = Block::new(rng, BITS),
            400..700 => drop(slice.with_bytes(request)?),
            _ => drop(request(block.bytes())?),
        }
        Ok(())
    }

    /// With no thread running, leaves nothing registered.
    fn settle(&self) {
        *locked(&self.mailbox) = None;
        eventually("every registration is undone", || {
            self.caches.iter().for_each(|cache| _ = locked(cache).flush());
            LIVE.load(Relaxed) == 0
        });
        trim();
    }
}

fn new_cache(set: &MonitorSet, variant: &str) -> Attempt<Arc<Cache<Flaky>>> {
    Ok(open::<FlakyJudge>(&format!("{},{variant}", set.options))?.1.into())
}

fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics under the lock")
}

/// The library's own threads are among those that get it.
fn signal_some_thread(rng: &mut Rng) {
    if let Some(thread) = rng.choice(threads().collect::<Vec<_>>()) {
        // SAFETY: the signal has a handler, and goes only to a thread of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
    }
}

extern "C" fn unmap_in_handler(_: libc::c_int) {
    // SAFETY: the location is this thread's own.
    let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let anywhere = Span { addr: 0, len: 1 };
    if anywhere.map(Route::Libc, ANONYMOUS, None).and_then(|page| page.unmap(Route::Libc)).is_ok() {
        SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: as above.
    unsafe { *errno = saved };
}
