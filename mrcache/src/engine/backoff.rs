//! Keeping misses on a device from offering again and again what the registrar has no room for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// Each refusal doubles the number of offers of that length which are left out. Races only blur the count.
#[derive(Default)]
pub(super) struct Backoff {
    refused_len: AtomicUsize,
    refusals: AtomicU32,
    to_skip: AtomicU32,
}

impl Backoff {
    pub(super) fn allows(&self, len: usize) -> bool {
        len < self.refused_len.load(Relaxed)
            || self.to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
    }

    pub(super) fn note(&self, len: usize, is_registered: bool) {
        if !is_registered {
            self.refused_len.store(len, Relaxed);
            self.to_skip.store(1 << self.refusals.fetch_add(1, Relaxed).min(12), Relaxed);
        } else if len >= self.refused_len.load(Relaxed) {
            self.refusals.store(0, Relaxed);
        }
    }
}
