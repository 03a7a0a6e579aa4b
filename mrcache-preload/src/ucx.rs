//! Feeding the copies of UCX that the program has loaded, and counting what their caches do.

use crate::are_monitors_off;
use crate::object::{Loaded, is_in_library};
use monitor_core::{AddrRange, Cause, Event, InlineSubscriber, Refusal, subscribe_inline};
use mrcache_peers::loaded::{feed_ucx_copy, ucx_blind_spot};
use mrcache_process::{PerProcess, heap, lock};
use mrcache_report::{self as report, PeerCounts, State, Status};
use std::array;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Each call also checks the hooks, which UCX never asks us to do. After an error, the shim makes
/// UCX forget each registration at once.
pub(crate) fn feed(copy: Loaded) -> Result<(), Refusal> {
    if are_monitors_off() {
        return Err(Refusal::new("MRCACHE_MONITORS is none"));
    }
    feed_ucx_copy(copy.library)
}

/// Gives a new cache its line in the report. Caches of one name share it.
///
/// # Safety
/// `cache` is a `ucs_rcache_t` of `copy`, which nobody has used yet.
pub(crate) unsafe fn note_cache(copy: Loaded, name: &str, cache: *mut c_void) {
    let refusal = feed(copy).err().map(|why| Status::new(State::Off, why));
    let counts = report::start().then(|| Counts::named(name)).flatten();
    // SAFETY: the caller's promise.
    let counts = counts.filter(|counts| unsafe { count_misses(cache.cast(), counts) }.is_some());
    report::note_peer("UCX", name, move || {
        let blind = || ucx_blind_spot().map(|spot| Status::new(State::Fed, spot));
        let status = refusal.clone().or_else(blind).unwrap_or(Status::new(State::Fed, ""));
        Status { counts: counts.map(Counts::read), ..status }
    });
}

/// How many of the latest registrations are followed until their memory is unmapped.
const FOLLOWED: usize = 128;

struct Counts {
    name: String,
    registrations: AtomicUsize,
    nanoseconds: AtomicU64,
    invalidations: AtomicU64,
    peak: AtomicU64,
    /// Their starts and ends. An end of 0 marks a free place.
    latest: [[AtomicUsize; 2]; FOLLOWED],
}

impl Counts {
    fn named(name: &str) -> Option<&'static Self> {
        static ALL: PerProcess<Mutex<Vec<&'static Counts>>> = PerProcess::new();
        let mut all = lock(ALL.get().ok()?);
        if let Some(known) = all.iter().find(|counts| counts.name == name) {
            return Some(known);
        }
        let (registrations, nanoseconds, invalidations, peak) = Default::default();
        let (name, latest) = (heap::string(name).ok()?, array::from_fn(|_| Default::default()));
        let counts = Self { name, registrations, nanoseconds, invalidations, peak, latest };
        let counts: &'static Self = Box::leak(heap::boxed(counts).ok()?);
        std::mem::forget(subscribe_inline(AddrRange::ALL, counts).ok()?);
        heap::push(&mut all, counts).ok().map(|()| counts)
    }

    fn add(&self, [start, end]: [usize; 2], took: Duration) {
        self.nanoseconds.fetch_add(took.as_nanos() as u64, Relaxed);
        let earlier = self.registrations.fetch_add(1, Relaxed);
        let at_once = (earlier as u64 + 1).saturating_sub(self.invalidations.load(Relaxed));
        self.peak.fetch_max(at_once, Relaxed);
        let place = &self.latest[earlier % FOLLOWED];
        place[0].store(start, Relaxed);
        place[1].store(end, Relaxed);
    }

    fn read(&self) -> PeerCounts {
        PeerCounts {
            registrations: self.registrations.load(Relaxed) as u64,
            invalidations: self.invalidations.load(Relaxed),
            peak_registrations: self.peak.load(Relaxed),
            registering: Some(Duration::from_nanos(self.nanoseconds.load(Relaxed))),
            ..PeerCounts::default()
        }
    }
}

// SAFETY: it only updates atomics.
unsafe impl InlineSubscriber for Counts {
    fn on_event(&self, event: Event) {
        if matches!(event.cause(), Cause::Mapped | Cause::Unknown) {
            return;
        }
        for [start, end] in self.latest.iter().take(self.registrations.load(Relaxed)) {
            if event.range().start() < end.load(Relaxed)
                && start.load(Relaxed) < event.range().end()
                && end.swap(0, Relaxed) != 0
            {
                self.invalidations.fetch_add(1, Relaxed);
            }
        }
    }
}

/// `mem_reg`. A region starts with its first address and its end.
type Register = unsafe extern "C" fn(usize, *mut usize, usize, *const [usize; 2], u16) -> i8;

/// A cache's `ucs_rcache_ops_t` with another first function, followed by what that one needs.
#[repr(C)]
struct Operations {
    /// UCX has 3 or 4. The rest leave room for later versions.
    functions: [usize; 8],
    register: Register,
    counts: &'static Counts,
}

/// Where a cache keeps its operations. It starts with its parameters, whose third word they are.
/// Older versions have an alignment there, and the operations two words on.
///
/// # Safety
/// `cache` is a `ucs_rcache_t`.
unsafe fn operations_of(cache: *mut usize) -> *mut *const usize {
    // SAFETY: the caller's promise.
    unsafe { cache.add(if cache.add(2).read().is_power_of_two() { 4 } else { 2 }).cast() }
}

/// Does nothing unless the cache looks as expected, with operations that are a library's static data.
///
/// # Safety
/// `cache` is a `ucs_rcache_t`, which nobody has used yet.
unsafe fn count_misses(cache: *mut usize, counts: &'static Counts) -> Option<()> {
    // SAFETY: the caller's promise. Only words that lie in a loaded library are read.
    unsafe {
        let theirs = operations_of(cache).read();
        let word = |index| {
            let address = theirs.wrapping_add(index);
            if is_in_library(address.cast()) { address.read() } else { 0 }
        };
        let mut functions: [usize; 8] = array::from_fn(word);
        let register = Some(functions[0]).filter(|it| is_in_library(*it as _))?;
        functions[0] = counted as Register as usize;
        let register = std::mem::transmute::<usize, Register>(register);
        let ours = heap::boxed(Operations { functions, register, counts }).ok()?;
        operations_of(cache).write(Box::into_raw(ours).cast());
    }
    Some(())
}

unsafe extern "C" fn counted(
    context: usize,
    cache: *mut usize,
    argument: usize,
    region: *const [usize; 2],
    flags: u16,
) -> i8 {
    // SAFETY: UCX has found this function in the cache's operations, so those are ours.
    unsafe {
        let (ours, began) = (&*operations_of(cache).read().cast::<Operations>(), Instant::now());
        let status = (ours.register)(context, cache, argument, region, flags);
        if status == 0 {
            ours.counts.add(*region, began.elapsed());
        }
        status
    }
}
