//! Keeps second mappings to a quarter of `vm.max_map_count`, so that the program's `mmap` works.

use crate::Obstacle;
use mrcache_process::{generation, is_generation, mapping_limit};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

static USED: AtomicUsize = AtomicUsize::new(0);
static MOST: AtomicUsize = AtomicUsize::new(0);
/// The process that these numbers are about.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Leave to have some mappings, which ends when it is dropped.
#[derive(Debug)]
pub(crate) struct Quota {
    mappings: usize,
    generation: u64,
}

impl Quota {
    pub(crate) fn take(mappings: usize) -> Result<Self, Obstacle> {
        let generation = generation();
        if GENERATION.load(Acquire) != generation {
            MOST.store(mapping_limit() / 4, Relaxed);
            // A thread that races with this may go uncounted, so the count never wraps below zero.
            if GENERATION.swap(generation, AcqRel) != generation {
                USED.store(0, Relaxed);
            }
        }
        let add = |used| Some(used + mappings).filter(|&sum| sum <= MOST.load(Relaxed));
        USED.fetch_update(Relaxed, Relaxed, add).map_err(|_| Obstacle::TooMany)?;
        Ok(Self { mappings, generation })
    }

    /// Whether it was taken in this process, and not in one that this was forked from.
    #[inline]
    pub(crate) fn is_this_process(&self) -> bool {
        is_generation(self.generation)
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        if self.is_this_process() {
            _ = USED
                .fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(self.mappings)));
        }
    }
}
