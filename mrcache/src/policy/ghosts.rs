//! The requests whose entries were evicted lately, and when each was last used. It may forget
//! one, or mistake one for another: that only makes eviction less wise.

use crate::base::arena::Numbers;

/// The words of a bucket. Each is zero, or has half of a fingerprint above a time.
const WAYS: usize = 4;
/// There are at least this many words for each entry that is kept.
const GHOSTS_PER_ENTRY: usize = 4;
const FEWEST_WORDS: usize = 4096;
/// A full bucket gives its last word to only one ghost in this many. So some ghosts outlast a
/// stream that is far longer than the table, and a working set of that length can still move in.
const LINGERING: u64 = 16;

#[derive(Default)]
pub(super) struct Ghosts(Option<Numbers>);

impl Ghosts {
    /// Notes that a request was last used at about `used`. `kept` entries are left in the cache.
    #[inline]
    pub(super) fn remember(&mut self, fingerprint: u64, used: u64, now: u64, kept: usize) {
        let wanted = (kept * GHOSTS_PER_ENTRY).max(FEWEST_WORDS);
        if self.0.as_ref().is_none_or(|words| words.len() < wanted) {
            self.0 = Numbers::new(wanted.next_power_of_two()).ok().or(self.0.take());
        }
        let Some(bucket) = self.bucket(fingerprint) else { return };
        let ways = if (fingerprint >> 24 ^ now).is_multiple_of(LINGERING) {
            WAYS - 1..WAYS
        } else {
            0..WAYS - 1
        };
        let age = |word: &&mut u64| if **word == 0 { u32::MAX } else { age_of(**word, now) };
        if let Some(oldest) = bucket[ways].iter_mut().max_by_key(age) {
            *oldest = fingerprint >> 32 << 32 | u64::from(used as u32);
        }
    }

    /// Forgets a request, and returns when it was last used.
    #[inline]
    pub(super) fn take(&mut self, fingerprint: u64, now: u64) -> Option<u64> {
        let word = std::mem::take(self.find(fingerprint)?);
        now.checked_sub(age_of(word, now).into())
    }

    /// How long ago a request was last used, if it is remembered.
    pub(super) fn age(&mut self, fingerprint: u64, now: u64) -> Option<u32> {
        self.find(fingerprint).map(|word| age_of(*word, now))
    }

    #[inline]
    fn find(&mut self, fingerprint: u64) -> Option<&mut u64> {
        let is_its = |word: &&mut u64| **word != 0 && (**word ^ fingerprint) >> 32 == 0;
        self.bucket(fingerprint)?.iter_mut().find(is_its)
    }

    #[inline]
    pub(super) fn prefetch(&self, fingerprint: u64) {
        self.0.as_ref().inspect(|words| words.prefetch(first_word(fingerprint, words)));
    }

    #[inline]
    fn bucket(&mut self, fingerprint: u64) -> Option<&mut [u64]> {
        let words = self.0.as_mut()?;
        let first = first_word(fingerprint, words);
        words.get_mut(first..first + WAYS)
    }
}

#[inline]
fn first_word(fingerprint: u64, words: &[u64]) -> usize {
    (fingerprint as usize).wrapping_mul(WAYS) & (words.len() - 1)
}

#[inline]
fn age_of(word: u64, now: u64) -> u32 {
    (now as u32).wrapping_sub(word as u32)
}
