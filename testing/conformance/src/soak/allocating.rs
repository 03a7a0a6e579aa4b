//! Threads that allocate, acquire, check and free.

use super::pace::{Length, drive};
use super::{check, open};
use crate::allocator::trim;
use crate::outcome::{Attempt, require};
use crate::{MonitorSet, UringJudge};
use fastrand::Rng;
use mrcache::AddrRange;
use mrcache::monitor::{Cause, Event, InlineSubscriber, subscribe_inline};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A block from the allocator, of which one part is used.
pub(super) struct Block {
    memory: Vec<u8>,
    part: std::ops::Range<usize>,
}

impl Block {
    /// From 256 bytes to `1 << bits`, with every order of magnitude as likely.
    pub(super) fn new(rng: &mut Rng, bits: u32) -> Self {
        let largest = 1 << rng.u32(9..=bits);
        let size = rng.usize(largest / 2..=largest);
        let len = rng.usize(8..=size.min(12_000));
        // Few offsets, so that a block at an old address often meets an old entry.
        let start = (size - len) / 2 * rng.usize(0..=2);
        Self { memory: Vec::with_capacity(size), part: start..start + len }
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let part = &mut self.memory.spare_capacity_mut()[self.part.clone()];
        // SAFETY: the bytes are written first.
        unsafe {
            part.as_mut_ptr().write_bytes(0, part.len());
            part.assume_init_mut()
        }
    }
}

#[derive(Default)]
struct GivenBack(AtomicU64);

// SAFETY: it only counts.
unsafe impl InlineSubscriber for GivenBack {
    fn on_event(&self, event: Event) {
        if matches!(event.cause(), Cause::Unmapped | Cause::Discarded) {
            self.0.fetch_add(1, Relaxed);
        }
    }
}

pub(super) fn run(set: &MonitorSet, length: Length) -> Attempt<String> {
    let (judge, cache) = &open::<UringJudge>(set.options)?;
    let given_back = Arc::new(GivenBack::default());
    let _subscription = subscribe_inline(AddrRange::ALL, given_back.clone())?;
    let rounds = drive(4, length, 1, |mut rng| {
        let mut blocks: [_; 8] = std::array::from_fn(|_| Block::new(&mut rng, 22));
        move || {
            let block = &mut blocks[rng.usize(..8)];
            match rng.u32(..200) {
                0 => trim(),
                1..120 => *block = Block::new(&mut rng, 22),
                _ => {}
            }
            check(judge, cache, block.bytes()).map(drop)
        }
    });
    let (counters, given_back) = (cache.counters(), given_back.0.load(Relaxed));
    let (hits, retired) = (counters.hits, counters.invalidations);
    require(hits > 0, "some requests hit")?;
    require(given_back > 0 && retired > 0, "the allocator gives cached pages back")?;
    Ok(format!(
        "{rounds} rounds, {hits} hits; {given_back} notices of pages given back, {retired} entries retired"
    ))
}
