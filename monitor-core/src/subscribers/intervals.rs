//! An immutable set of items with ranges, which finds those that overlap a range without looking
//! at the others. Searching is on the event path: it does not allocate, lock or panic.
//!
//! The set is a list of sorted runs, each more than twice as long as the one before it. Adding an
//! item makes a new first run out of the item and the shortest runs, and shares the rest with the
//! old set. So a set of `n` items has at most `log n` runs, and an item is copied `log n` times.
//!
//! A run is read as a balanced tree, in which the root of any slice is its middle entry. Each root
//! knows the highest end in its slice, so a search skips the slices that end too early.

use crate::AddrRange;
use mrcache_process::heap::{self, NoMemory};
use std::iter;
use std::ops::ControlFlow;
use triomphe::Arc;

/// A run of at most this many items, as most processes have, is quicker to scan than to search.
const SHORT: usize = 8;

pub(super) struct Intervals<T> {
    /// The first run, in the order of its starts.
    entries: Vec<Entry<T>>,
    older: Option<Arc<Self>>,
}

struct Entry<T> {
    range: AddrRange,
    /// The highest end in the slice whose root this is.
    reach: usize,
    item: T,
}

impl<T: Clone> Intervals<T> {
    /// The items of `old`, and one more.
    pub(super) fn with(
        old: Option<&Arc<Self>>,
        range: AddrRange,
        item: T,
    ) -> Result<Self, NoMemory> {
        let (mut entries, mut older) = (heap::collect([Entry { range, reach: 0, item }])?, old);
        while let Some(run) = older.filter(|run| run.entries.len() <= 2 * entries.len()) {
            heap::extend(&mut entries, run.entries.iter().map(Entry::copy))?;
            older = run.older.as_ref();
        }
        Ok(Self::sorted(entries, older.cloned()))
    }

    /// The items that are `wanted`, in one run. It allocates only if there are some.
    pub(super) fn only(&self, wanted: impl Fn(&T) -> bool) -> Result<Self, NoMemory> {
        let kept = self.runs().flatten().filter(|entry| wanted(&entry.item));
        Ok(Self::sorted(heap::collect(kept.map(Entry::copy))?, None))
    }

    pub(super) fn len(&self) -> usize {
        self.runs().map(<[_]>::len).sum()
    }

    /// Visits the items whose ranges share a byte with `range`, until `visit` breaks.
    #[inline(always)]
    pub(super) fn overlapping(
        &self,
        range: AddrRange,
        mut visit: impl FnMut(&T) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for run in self.runs() {
            if run.len() > SHORT {
                search(run, range, &mut visit)?;
                continue;
            }
            for entry in run.iter().filter(|entry| entry.range.overlaps(range)) {
                visit(&entry.item)?;
            }
        }
        ControlFlow::Continue(())
    }

    #[inline(always)]
    fn runs(&self) -> impl Iterator<Item = &[Entry<T>]> {
        iter::successors(Some(self), |set| set.older.as_deref()).map(|set| &set.entries[..])
    }

    fn sorted(mut entries: Vec<Entry<T>>, older: Option<Arc<Self>>) -> Self {
        entries.sort_unstable_by_key(|entry| entry.range.start());
        note_reach(&mut entries);
        Self { entries, older }
    }
}

impl<T: Clone> Entry<T> {
    fn copy(&self) -> Self {
        Self { item: self.item.clone(), ..*self }
    }
}

/// Fills in each entry's `reach`, and returns the highest end of all.
fn note_reach<T>(slice: &mut [Entry<T>]) -> usize {
    let (lower, [root, higher @ ..]) = slice.split_at_mut(slice.len() / 2) else { return 0 };
    root.reach = root.range.end().max(note_reach(lower)).max(note_reach(higher));
    root.reach
}

#[inline(never)]
fn search<T>(
    mut slice: &[Entry<T>],
    range: AddrRange,
    visit: &mut impl FnMut(&T) -> ControlFlow<()>,
) -> ControlFlow<()> {
    while let Some((lower, [root, higher @ ..])) = slice.split_at_checked(slice.len() / 2)
        && root.reach > range.start()
        && slice.first().is_some_and(|first| first.range.start() < range.end())
    {
        search(lower, range, visit)?;
        if root.range.overlaps(range) {
            visit(&root.item)?;
        }
        slice = higher;
    }
    ControlFlow::Continue(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_a_scan_finds_in_few_runs() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = || {
            let longest = 1 << rng.usize(..12);
            AddrRange::saturating(rng.usize(..4000), rng.usize(..longest))
        };
        let (mut set, mut all) = (None::<Arc<Intervals<usize>>>, Vec::new());
        for number in 0..1500 {
            all.push((random(), number));
            let mut new = Intervals::with(set.as_ref(), all[all.len() - 1].0, number).unwrap();
            if number % 400 == 399 {
                new = new.only(|number| number % 3 != 0).unwrap();
                all.retain(|(_, number)| number % 3 != 0);
            }
            let (wanted, mut found) = (random(), Vec::new());
            let _ = new.overlapping(wanted, |number| {
                found.push(*number);
                ControlFlow::Continue(())
            });
            found.sort();
            let scanned = all.iter().filter(|(range, _)| range.overlaps(wanted));
            assert_eq!(found, scanned.map(|(_, number)| *number).collect::<Vec<_>>());
            assert_eq!(new.len(), all.len());
            assert!(new.runs().count() <= all.len().ilog2() as usize + 1);
            set = Some(Arc::new(new));
        }
    }
}
