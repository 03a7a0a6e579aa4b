//! One thread unmaps while another is handed the same address.

use crate::child::threads;
use crate::outcome::{Attempt, Outcome, Setback};
use crate::route::Route;
use crate::span::Span;
use crate::trial::{Primed, Trial};
use crate::way::{Sign, Way};
use mrcache::monitor::{Event, InlineSubscriber, subscribe_inline};
use mrcache_process::nap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, thread};

/// How often a race is run, and how often at most to show a gap that is known.
const ROUNDS: usize = 40;
const ROUNDS_FOR_A_GAP: usize = 400;

pub(super) const WAYS: &[Way] = &[
    Way::new("race-unmap", "`munmap` by this route, racing an unheard `mmap`", |trial| {
        race(trial, trial.route, Route::Unheard)
    })
    .sign(Sign::ReportedLate),
    Way::new("race-map", "`mmap` by this route, racing an unheard `munmap`", |trial| {
        race(trial, Route::Unheard, trial.route)
    })
    .by(&[Route::Libc, Route::Syscall])
    .sign(Sign::ReportedLate),
    Way::new("race-notice", "reuse while the notice of a `munmap` is half delivered", held_notice),
];

fn race(trial: &Trial, unmap: Route, map: Route) -> Attempt {
    take_turns_on_one_processor();
    let span = Span::anonymous()?;
    let mut outcome = Outcome::Uncached;
    for _ in 0..if trial.expected == Outcome::Stale { ROUNDS_FOR_A_GAP } else { ROUNDS } {
        let primed = trial.prime(span)?;
        match reuse_while_unmapping(trial, &primed, unmap, map, || true)? {
            Outcome::Stale => return Ok(Outcome::Stale),
            Outcome::Uncached if trial.expected == Outcome::Uncached => break,
            Outcome::Uncached => {}
            fresh => outcome = fresh,
        }
    }
    // The gap is there only while userfaultfd's thread lags, and the scheduler decides that.
    let is_by_chance = trial.expected == Outcome::Stale && trial.set.has_userfaultfd();
    Ok(if is_by_chance { Outcome::Eluded } else { outcome })
}

/// When the unmapper then blocks in the kernel, the mapper is as likely to run next as the
/// monitor's thread, on a machine of any size. Where this is denied the race is only rarer.
fn take_turns_on_one_processor() {
    // SAFETY: the structures are valid when zeroed, and the threads are this process's.
    unsafe {
        let (mut one, parameter): (libc::cpu_set_t, libc::sched_param) = mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu().max(0) as usize, &mut one);
        for thread in threads() {
            libc::sched_setaffinity(thread, size_of_val(&one), &one);
            libc::sched_setscheduler(thread, libc::SCHED_BATCH, &parameter);
        }
    }
}

/// This thread unmaps. Another maps the address as soon as it can and `may`, and requests it.
fn reuse_while_unmapping(
    trial: &Trial,
    primed: &Primed<'_>,
    unmap: Route,
    map: Route,
    may: impl Fn() -> bool + Sync,
) -> Attempt {
    let (span, returned) = (primed.span, AtomicBool::new(false));
    let (ready, is_ready) = mpsc::sync_channel(0);
    thread::scope(|scope| {
        let mapper = scope.spawn(|| {
            let _ = ready.send(());
            loop {
                let is_last_try = returned.load(SeqCst);
                match (is_last_try || may()).then(|| span.fill(map)) {
                    Some(Ok(_)) => return primed.verdict_on(&*trial.subject().acquire(span)?),
                    Some(Err(error)) if is_last_try => return Err(Setback::from(error)),
                    _ => thread::yield_now(),
                }
            }
        });
        let _ = is_ready.recv();
        let unmapped = span.unmap(unmap);
        // With userfaultfd the call can return while its notice is held.
        returned.store(true, SeqCst);
        let outcome = mapper.join().expect("the thread does not panic");
        unmapped.map_err(Setback::from).and(outcome)
    })
}

/// Stops the first notice that comes after the pages have gone, before the cache hears it.
struct Gate {
    span: Span,
    is_armed: AtomicBool,
    has_closed: AtomicBool,
}

// SAFETY: it breaks the rule against waiting on purpose, but for a bounded time.
unsafe impl InlineSubscriber for Gate {
    fn on_event(&self, _: Event) {
        let is_mapped = self.span.call(Route::Unheard, libc::SYS_msync, &[0]).is_ok();
        if !is_mapped && self.is_armed.swap(false, SeqCst) {
            self.has_closed.store(true, SeqCst);
            nap(Duration::from_millis(30));
        }
    }
}

fn held_notice(trial: &mut Trial) -> Attempt {
    let span = Span::anonymous()?;
    let gate = Arc::new(Gate { span, is_armed: true.into(), has_closed: false.into() });
    let _subscription = subscribe_inline(span.range(), gate.clone())?;
    trial.open()?; // Subscribers are called in order, so the cache must come second.
    let primed = trial.prime(span)?;
    let may = || gate.has_closed.load(SeqCst);
    reuse_while_unmapping(trial, &primed, trial.route, Route::Unheard, may)
}
