//! Which of a chunk's units are free.
//!
//! A peer can write to all of a chunk, so an allocator's headers must not lie in it. `rlsf` is
//! therefore given a small private stand-in, with one granule for each unit of the chunk. A run of
//! units is a block of so many granules there, header included, at the same position.

use mrcache_process::heap::{self, NoMemory};
use rlsf::{GRANULARITY, Tlsf};
use std::alloc::Layout;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// `rlsf` sorts free blocks by their power of two, and then into this many classes.
const CLASSES: usize = 16;
const MOST_UNITS: usize = 1 << 30;
/// What `rlsf` puts before each block.
const HEADER: usize = GRANULARITY / 2;

#[repr(C, align(32))]
struct Granule([MaybeUninit<u8>; GRANULARITY]);

pub(crate) struct Units {
    blocks: Box<Tlsf<'static, u32, u16, 32, CLASSES>>,
    /// Only its spare capacity is used, and only by `blocks`.
    stand_in: Vec<Granule>,
}

/// Units in a row that have been taken.
pub(crate) struct Run(NonNull<u8>);

// SAFETY: the pointer is followed only by the `Units` that it came from.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Units {
    /// The fewest units among which a run of `count` is found: a search starts at the next class.
    pub(crate) fn enough_for(count: usize) -> Option<usize> {
        let class = ((1 << count.checked_ilog2()?) / CLASSES).max(1);
        (count <= MOST_UNITS).then(|| count.next_multiple_of(class))
    }

    #[inline(never)] // The lists may pass through its frame.
    pub(crate) fn new(count: usize) -> Result<Self, NoMemory> {
        let mut blocks = Box::write(heap::room()?, const { Tlsf::new() });
        let (mut stand_in, granules) = (Vec::<Granule>::new(), count + 1); // One marks the end.
        stand_in.try_reserve_exact(granules)?;
        let start = NonNull::new(stand_in.as_mut_ptr().cast()).ok_or(NoMemory)?;
        let all = NonNull::slice_from_raw_parts(start, granules * GRANULARITY);
        // SAFETY: the vector has that room, and neither moves it nor uses it until both are dropped.
        unsafe { blocks.insert_free_block_ptr(all) };
        Ok(Self { blocks, stand_in })
    }

    pub(crate) fn take(&mut self, count: usize) -> Option<Run> {
        let layout = Layout::from_size_align(count * GRANULARITY - HEADER, 1).ok()?;
        self.blocks.allocate(layout).map(Run)
    }

    /// The number of the run's first unit.
    pub(crate) fn position(&self, run: &Run) -> usize {
        (run.0.addr().get() - self.stand_in.as_ptr().addr()) / GRANULARITY
    }

    pub(crate) fn put_back(&mut self, run: Run) {
        assert!(self.position(&run) < self.stand_in.capacity(), "the run is another chunk's");
        // SAFETY: it came from `take` on these units, and this is its last use.
        unsafe { self.blocks.deallocate(run.0, 1) };
    }
}
