//! A ring's buffer table, and which of its slots are free.

use crate::{explain, sys};
use mrcache::{AddrRange, RegistrarError};
use mrcache_process::{
    arm_fork_detection, generation, heap, is_generation, kernel_version, lock, nap,
};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The kernel's `IORING_MAX_REG_BUFFERS`.
pub(crate) const MAX_SLOTS: usize = 1 << 14;
/// The longest that an old kernel takes to unpin, with a margin.
const UNPIN_DELAY: Duration = Duration::from_millis(1500);

/// A registered buffer: the key of a [`Uring`](crate::Uring).
#[derive(Debug)]
pub struct FixedBuffer {
    index: u16,
    table: u64,
}

impl FixedBuffer {
    /// The value for a submission's `buf_index`.
    #[inline]
    pub fn index(&self) -> u16 {
        self.index
    }
}

pub(crate) struct Table {
    ring: OwnedFd,
    id: u64,
    generation: u64,
    /// Before Linux 6.4, an emptied slot is unpinned by a work item that is delayed by a second.
    unpins_late: bool,
    slots: Mutex<Slots>,
}

/// Both lists have room for every slot, so that nothing is allocated under the lock.
#[derive(Default)]
struct Slots {
    free: Vec<u16>,
    /// These were deregistered by a thread that the ring does not accept, and so are still pinned.
    abandoned: Vec<u16>,
    /// When a slot was last emptied. It is kept only where the kernel unpins late.
    last_emptied: Option<Instant>,
}

impl Table {
    pub(crate) fn new(ring: impl AsFd, count: usize) -> Result<Self, RegistrarError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        if !(1..=MAX_SLOTS).contains(&count) {
            let why =
                format_args!("an io_uring has from 1 to {MAX_SLOTS} buffer slots, not {count}");
            return Err(RegistrarError::new(libc::EINVAL, heap::text(why)));
        }
        // A child that took the table for its own would pin its pages in the parent's slots.
        arm_fork_detection().map_err(|error| explain::because("forks cannot be noticed", error))?;
        let mut slots = Slots::default();
        heap::extend(&mut slots.free, (0..count as u16).rev()).map_err(explain::no_memory)?;
        slots.abandoned.try_reserve_exact(count).map_err(explain::no_memory)?;
        let ring = ring.as_fd().try_clone_to_owned();
        let ring =
            ring.map_err(|error| explain::because("cannot copy the ring's descriptor", error))?;
        sys::create_table(ring.as_fd(), count as u16).map_err(explain::table)?;
        Ok(Self {
            ring,
            id: NEXT_ID.fetch_add(1, Relaxed),
            generation: generation(),
            unpins_late: kernel_version().is_some_and(|version| version < (6, 4)),
            slots: Mutex::new(slots),
        })
    }

    /// Whether this process made the table. An inherited one must not be used at all.
    pub(crate) fn is_ours(&self) -> bool {
        is_generation(self.generation)
    }

    pub(crate) fn holds(&self, buffer: &FixedBuffer) -> bool {
        buffer.table == self.id
    }

    pub(crate) fn pin(&self, range: AddrRange) -> Result<FixedBuffer, RegistrarError> {
        if range.is_empty() {
            return Err(RegistrarError::new(libc::EINVAL, "io_uring pins no empty range"));
        }
        self.empty_abandoned();
        let full = RegistrarError::new(libc::ENOSPC, "every buffer slot of the io_uring is in use");
        // Slots that are emptied from now on do not prolong the wait, or it might never end.
        let (index, last_emptied) = {
            let mut slots = lock(&self.slots);
            (slots.free.pop().ok_or(full)?, slots.last_emptied)
        };
        loop {
            let is_unpinning = last_emptied.is_some_and(|time| time.elapsed() < UNPIN_DELAY);
            match sys::set_slot(self.ring.as_fd(), index, Some(range)) {
                Ok(()) => return Ok(FixedBuffer { index, table: self.id }),
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) && is_unpinning => {
                    nap(Duration::from_millis(10));
                }
                Err(error) => {
                    lock(&self.slots).free.push(index);
                    return Err(explain::pin(error, range));
                }
            }
        }
    }

    pub(crate) fn unpin(&self, buffer: FixedBuffer) -> Result<(), RegistrarError> {
        if !self.holds(&buffer) {
            return Err(RegistrarError::new(libc::EINVAL, "the buffer belongs to another ring"));
        }
        match self.empty(buffer.index) {
            Ok(()) => self.empty_abandoned(),
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {}
            Err(error) => return Err(explain::because("io_uring_register", error)),
        }
        Ok(())
    }

    /// Empties a slot, or leaves it for a later call.
    fn empty(&self, index: u16) -> io::Result<()> {
        let outcome = sys::set_slot(self.ring.as_fd(), index, None);
        let emptied = self.unpins_late.then(Instant::now);
        let mut slots = lock(&self.slots);
        if outcome.is_ok() {
            slots.free.push(index);
            slots.last_emptied = emptied;
        } else {
            slots.abandoned.push(index);
        }
        outcome
    }

    fn empty_abandoned(&self) {
        let next = || lock(&self.slots).abandoned.pop();
        while next().is_some_and(|index| self.empty(index).is_ok()) {}
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // On failure the table, with any abandoned pins, lasts as long as the ring.
        let _ = sys::destroy_table(self.ring.as_fd());
    }
}
