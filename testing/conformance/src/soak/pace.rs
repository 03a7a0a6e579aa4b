//! Running threads for a time, and noticing one that hangs.

use super::{end, give_up};
use crate::Outcome;
use crate::outcome::Attempt;
use fastrand::Rng;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(50);
/// A thread that takes this long over one round has hung.
const PATIENCE: Duration = Duration::from_secs(90);

/// A load ends when it has run for both.
#[derive(Clone, Copy, Debug)]
pub struct Length {
    /// The least time.
    pub seconds: u64,
    /// The least number of rounds, of all its threads together.
    pub rounds: u64,
}

impl Length {
    /// How long a control has to go stale.
    pub(super) const CONTROL: Self = Self { seconds: 0, rounds: 400_000 };
}

/// Runs a share of `length` on `threads` threads, and returns the number of rounds.
/// `worker` makes a thread's round, from a seeded generator.
pub(super) fn drive<R: FnMut() -> Attempt<()>>(
    threads: usize,
    length: Length,
    shares: u32,
    worker: impl Fn(Rng) -> R + Sync,
) -> u64 {
    static SEED: AtomicU64 = AtomicU64::new(0);
    let counts: Vec<AtomicU64> = (0..threads).map(|_| 0.into()).collect();
    let total = || counts.iter().map(|count| count.load(Relaxed)).sum::<u64>();
    let (stop, deadline) =
        (AtomicBool::new(false), Instant::now() + Duration::from_secs(length.seconds) / shares);
    let work = |count: &AtomicU64| {
        let mut round = worker(Rng::with_seed(SEED.fetch_add(1, Relaxed)));
        while !stop.load(Relaxed) {
            round().unwrap_or_else(|setback| give_up(setback));
            count.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        let start = |count| (scope.spawn(move || work(count)), count, 0, Instant::now());
        let mut workers: Vec<_> = counts.iter().map(start).collect();
        while !workers.is_empty() {
            thread::sleep(TICK);
            for (worker, count, seen, since) in &mut workers {
                if worker.is_finished() && !stop.load(Relaxed) {
                    end(Outcome::Failed, "a thread panicked");
                } else if *seen != count.load(Relaxed) {
                    (*seen, *since) = (count.load(Relaxed), Instant::now());
                } else if since.elapsed() > PATIENCE {
                    end(Outcome::Failed, &format!("a thread hung, after {} rounds", total()));
                }
            }
            for (worker, ..) in workers.extract_if(.., |(worker, ..)| worker.is_finished()) {
                worker.join().unwrap_or_else(|_| end(Outcome::Failed, "a thread panicked"));
            }
            if Instant::now() >= deadline && total() >= length.rounds.div_ceil(shares.into()) {
                stop.store(true, Relaxed);
            }
        }
    });
    total()
}
