//! What the caches of one process share.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

#[derive(Default)]
pub(super) struct Shared {
    charged_bytes: AtomicUsize,
    unpins: AtomicU64,
}

impl Shared {
    /// The sum that the default of `max_bytes` bounds.
    pub(super) fn charged_bytes(&self) -> &AtomicUsize {
        &self.charged_bytes
    }

    /// A number that moves whenever something has been deregistered.
    #[inline]
    pub(super) fn unpins(&self) -> u64 {
        self.unpins.load(SeqCst)
    }

    #[inline]
    pub(super) fn count_unpin(&self) {
        self.unpins.fetch_add(1, SeqCst);
    }
}
