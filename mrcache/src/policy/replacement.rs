//! Which entry goes next. Time here is the count of entries that have arrived.
//!
//! A new entry waits in a short queue, *probation*, from which nearly all evictions come. So a
//! stream of buffers that are used once pushes out only its own. The rest of the entries are in the
//! *main* queue, and there are three ways in:
//!
//! - While the cache is growing, probation overflows into it.
//! - An entry that is hit on two laps of probation is promoted. One lap is not enough, because a
//!   buffer is often used a few times in a row and then never again.
//! - A request whose entry was evicted lately takes the place of the main queue's oldest entry, if
//!   that one has not been used since the request was last made. In a loop that is too long for
//!   the cache this never holds, so most of the loop stays. Once the program has moved on, it does.
//!
//! Where lengths differ, probation is longer by their spread. Otherwise each large buffer would
//! push entries out of the main queue, and the small ones after it would overflow into their place.
//!
//! Hits leave no time behind, only a sign that there was one. A hand goes round the main queue,
//! and turns each sign into a time by which the entry was last used.

use super::ghosts::Ghosts;
use super::queue::Queue;
use crate::index::{Entry, Scanner};
use crate::record::{QueueName, Tier};

/// Probation overflows when it has more than one part in this many.
const LARGEST_SHARE: usize = 16;
/// With less than one part in this many, it lets the main queue give up an older entry.
const SMALLEST_SHARE: usize = 32;
/// How far the hand moves at most for an eviction, and for a request that has come back.
const STEPS_TO_EVICT: usize = 4;
const STEPS_TO_DISPLACE: usize = 64;
/// Eviction counts as steady until this many entries have arrived without one.
const LULL: u64 = 64;

/// A request has come back soon if no more entries than this have arrived since its last use.
const SOON: u32 = 32;

/// Whether the shares are counted in entries or in bytes. The tighter limit decides.
#[derive(Clone, Copy)]
pub(super) enum Measure {
    Entries,
    Bytes,
}

/// The shortest and the longest of the entries that were evicted in this period and the last.
#[derive(Default)]
struct Spread {
    periods: [Option<(usize, usize)>; 2],
    ends_at: u64,
}

impl Spread {
    /// Starts a new period of `length` if it is time.
    #[inline]
    fn advance(&mut self, now: u64, length: u64) {
        if now >= self.ends_at {
            (self.periods, self.ends_at) = ([None, self.periods[0]], now + length);
        }
    }

    #[inline]
    fn note(&mut self, len: usize) {
        let (shortest, longest) = self.periods[0].unwrap_or((len, len));
        self.periods[0] = Some((shortest.min(len), longest.max(len)));
    }

    #[inline]
    fn bytes(&self) -> usize {
        let spreads = self.periods.iter().flatten().map(|(shortest, longest)| longest - shortest);
        spreads.max().unwrap_or(0)
    }
}

pub(super) struct Replacement {
    probation: Queue,
    main: Queue,
    /// Entries that have lost their place in the main queue, and go first.
    demoted: Queue,
    ghosts: Ghosts,
    spread: Spread,
    now: u64,
    steady_until: u64,
    may_end_sampling: bool,
}

impl Default for Replacement {
    fn default() -> Self {
        let [probation, main, demoted] =
            [QueueName::Probation, QueueName::Main, QueueName::Demoted].map(Queue::new);
        let (ghosts, spread) = Default::default();
        Self {
            probation,
            main,
            demoted,
            ghosts,
            spread,
            now: 0,
            steady_until: 0,
            may_end_sampling: true,
        }
    }
}

impl Replacement {
    pub(super) fn len(&self) -> usize {
        self.probation.len() + self.main.len() + self.demoted.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        self.demoted.iter().chain(self.probation.iter()).chain(self.main.iter())
    }

    /// Whether entries are being evicted about as fast as they arrive.
    pub(super) fn is_steady(&self) -> bool {
        self.now < self.steady_until
    }

    /// Says whether endless sampling ends for an entry that proves to be in use.
    #[inline]
    pub(super) fn allow_sampling_to_end(&mut self, may_end_sampling: bool) {
        self.may_end_sampling = may_end_sampling;
    }

    /// Starts to fetch the ghost of a request.
    #[inline]
    pub(super) fn prefetch(&self, fingerprint: u64) {
        self.ghosts.prefetch(fingerprint);
    }

    /// Whether the request was evicted, and is being made again soon after its last use.
    pub(super) fn has_come_back(&mut self, fingerprint: u64) -> bool {
        self.ghosts.age(fingerprint, self.now).is_some_and(|age| age <= SOON)
    }

    /// Takes note that an entry which is in none of these queues is being used.
    pub(super) fn touch(&self, entry: &Entry) {
        entry.record().recency.used_after.set(self.now);
    }

    /// Decides where a new entry belongs. `fingerprint` stands for the request that made it.
    #[inline]
    pub(super) fn arrive(&mut self, entry: &Entry, fingerprint: u64, scanner: &mut Scanner) {
        self.now += 1;
        self.spread.advance(self.now, LULL.max(self.len() as u64));
        let last_use = self.ghosts.take(fingerprint, self.now);
        let has_place = last_use.is_some_and(|last_use| self.displace(last_use, scanner));
        entry.record().recency.tier.set(if has_place { Tier::Main } else { Tier::FirstLap });
        entry.record().recency.fingerprint.set(fingerprint);
    }

    /// Lines up an entry that has just arrived, or that was taken out while it was held.
    #[inline]
    pub(super) fn add(&mut self, entry: &'static Entry) {
        let recency = &entry.record().recency;
        recency.used_after.set(self.now);
        recency.used_before.set(self.now);
        self.line_up(entry, recency.tier.get());
    }

    /// Lets probation overflow. The cache must be within its limits, or the main queue would grow
    /// beyond its share, and the next evictions would come from there.
    #[inline]
    pub(super) fn overflow(&mut self, measure: Measure) {
        let slack = self.spread.bytes();
        while self.probation.len() > 1 && self.probation_exceeds(LARGEST_SHARE, measure, slack) {
            self.probation.pop_front().inspect(|oldest| self.line_up(oldest, Tier::Main));
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, entry: &Entry) {
        _ = self.probation.remove(entry) || self.main.remove(entry) || self.demoted.remove(entry);
    }

    /// Takes out the entry that should go next, or else one that it has found to be held or retired.
    #[inline]
    pub(super) fn next(
        &mut self,
        measure: Measure,
        scanner: &mut Scanner,
    ) -> Option<&'static Entry> {
        self.turn_hand(STEPS_TO_EVICT, scanner);
        if self.main.first().is_some_and(|entry| is_held_or_retired(entry, scanner)) {
            return self.main.pop_front();
        }
        while let Some(entry) = self.demoted.pop_front() {
            if !self.notice_use(entry, scanner) {
                return Some(entry);
            }
            self.line_up(entry, Tier::Main);
        }
        while let Some(entry) = self.probation.first() {
            let since = entry.record().recency.used_after.get();
            if !self.probation_exceeds(SMALLEST_SHARE, measure, 0) && self.has_unused_since(since) {
                return self.main.pop_front();
            }
            self.probation.remove(entry);
            if !self.notice_use(entry, scanner) {
                return Some(entry);
            }
            let is_first_lap = entry.record().recency.tier.get() == Tier::FirstLap;
            self.line_up(entry, if is_first_lap { Tier::SecondLap } else { Tier::Main });
        }
        self.turn_hand(self.main.len(), scanner);
        self.main.pop_front()
    }

    /// Takes note that an entry from [`next`](Self::next) has been evicted.
    #[inline]
    pub(super) fn evicted(&mut self, entry: &Entry) {
        let (recency, kept) = (&entry.record().recency, self.len());
        self.ghosts.remember(recency.fingerprint.get(), recency.used_after.get(), self.now, kept);
        self.steady_until = self.now + LULL;
        self.spread.note(entry.len());
        self.probation
            .first()
            .inspect(|next| self.prefetch(next.record().recency.fingerprint.get()));
    }

    /// Demotes the main queue's oldest entry if it has not been used since `time`.
    #[inline(never)]
    fn displace(&mut self, time: u64, scanner: &mut Scanner) -> bool {
        self.turn_hand(STEPS_TO_DISPLACE, scanner);
        let oldest = self.has_unused_since(time).then(|| self.main.pop_front()).flatten();
        oldest.inspect(|oldest| self.demoted.push_back(oldest)).is_some()
    }

    /// Whether the entry under the hand has not been used since `time`.
    #[inline]
    fn has_unused_since(&self, time: u64) -> bool {
        let is_older = |entry: &Entry| entry.record().recency.used_before.get() < time;
        self.main.first().is_some_and(|entry| !entry.state().was_used() && is_older(entry))
    }

    /// Moves the hand past entries that have been used, by at most `steps` and one lap.
    #[inline]
    fn turn_hand(&mut self, steps: usize, scanner: &mut Scanner) {
        for _ in 0..steps.min(self.main.len()) {
            let Some(entry) = self.main.first().filter(|it| self.notice_use(it, scanner)) else {
                return;
            };
            self.main.remove(entry);
            self.main.push_back(entry);
        }
    }

    /// Whether an idle entry has been hit since this was last asked.
    #[inline]
    fn notice_use(&self, entry: &'static Entry, scanner: &mut Scanner) -> bool {
        let was_used = entry.state().was_used() && !is_held_or_retired(entry, scanner);
        if was_used {
            scanner.sample(entry);
            let recency = &entry.record().recency;
            // It has now been in use for two laps or more, so it is worth the barrier that it may cost.
            if self.may_end_sampling && recency.tier.get() != Tier::FirstLap {
                entry.life().let_sampling_end();
            }
            recency.used_after.set(recency.used_before.replace(self.now));
        }
        was_used
    }

    #[inline]
    fn line_up(&mut self, entry: &'static Entry, tier: Tier) {
        entry.record().recency.tier.set(tier);
        if tier == Tier::Main { &mut self.main } else { &mut self.probation }.push_back(entry);
    }

    /// Whether probation has more than one part in `parts`, leaving out `slack` of its bytes.
    #[inline]
    fn probation_exceeds(&self, parts: usize, measure: Measure, slack: usize) -> bool {
        let (probation, main) = match measure {
            Measure::Entries => (self.probation.len(), self.main.len()),
            Measure::Bytes => (self.probation.bytes().saturating_sub(slack), self.main.bytes()),
        };
        probation > main / (parts - 1)
    }
}

#[inline]
fn is_held_or_retired(entry: &'static Entry, scanner: &Scanner) -> bool {
    !entry.state().is_live() || scanner.is_known_held(entry)
}
