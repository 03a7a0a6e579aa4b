//! The registrar, and what becomes of it in a forked child.

use crate::ring::OwnRing;
use crate::table::{MAX_SLOTS, Table};
use crate::{FixedBuffer, explain};
use io_uring::opcode::{ReadFixed, WriteFixed};
use io_uring::types::Fd;
use mrcache::{AddrRange, Capabilities, Registrar, RegistrarError, Request};
use mrcache_process::{Published, heap};
use std::fmt;
use std::os::fd::{AsFd, AsRawFd};

/// Registers memory as fixed buffers of one io_uring.
pub struct Uring {
    /// It is never empty. A forked child replaces it, and leaks what it has inherited.
    state: Published<State>,
    slots: usize,
}

struct State {
    table: Table,
    own: Option<OwnRing>,
}

impl State {
    fn with_own_ring(slots: usize) -> Result<Self, RegistrarError> {
        let own = OwnRing::new()?;
        Ok(Self { table: Table::new(&own, slots)?, own: Some(own) })
    }

    fn boxed(self) -> Result<Box<Self>, RegistrarError> {
        heap::boxed(self).map_err(explain::no_memory)
    }
}

impl Uring {
    /// A registrar with a ring of its own, and as many slots as the kernel allows.
    /// Where io_uring is missing or forbidden, the error says why.
    pub fn new() -> Result<Self, RegistrarError> {
        Self::with_slots(MAX_SLOTS)
    }

    /// As [`new`](Self::new), with room for `slots` buffers.
    pub fn with_slots(slots: usize) -> Result<Self, RegistrarError> {
        Self::of(State::with_own_ring(slots)?, slots)
    }

    /// A registrar on the caller's ring, which must have no registered buffers.
    ///
    /// It duplicates the descriptor, and owns the ring's buffer table until it is dropped.
    pub fn on_ring(ring: impl AsFd, slots: usize) -> Result<Self, RegistrarError> {
        Self::of(State { table: Table::new(ring, slots)?, own: None }, slots)
    }

    fn of(state: State, slots: usize) -> Result<Self, RegistrarError> {
        Ok(Self { state: Published::new(state.boxed()?), slots })
    }

    /// Writes `bytes`, which lie in `buffer`, to `file` with `WRITE_FIXED`, and returns how many
    /// were written. Without an `offset` it uses the file's position.
    ///
    /// It needs a registrar with its own ring, where operations run one at a time: one that
    /// blocks holds up the others.
    pub fn write_fixed(
        &self,
        file: impl AsFd,
        buffer: &FixedBuffer,
        bytes: &[u8],
        offset: Option<u64>,
    ) -> Result<usize, RegistrarError> {
        let file = Fd(file.as_fd().as_raw_fd());
        let write = WriteFixed::new(file, address(bytes.as_ptr()), length(bytes), buffer.index());
        // SAFETY: the kernel only reads the memory.
        unsafe { self.ring_of(buffer)?.run(&write.offset(offset.unwrap_or(u64::MAX)).build()) }
    }

    /// As [`write_fixed`](Self::write_fixed), but reads from `file` with `READ_FIXED`.
    ///
    /// # Safety
    /// The pages of `bytes` have not changed since `buffer` was registered: the old ones could
    /// now be mapped elsewhere. A handle acquired for `bytes` under a working monitor ensures it.
    pub unsafe fn read_fixed(
        &self,
        file: impl AsFd,
        buffer: &FixedBuffer,
        bytes: &mut [u8],
        offset: Option<u64>,
    ) -> Result<usize, RegistrarError> {
        let file = Fd(file.as_fd().as_raw_fd());
        let read = ReadFixed::new(file, address(bytes.as_mut_ptr()), length(bytes), buffer.index());
        // SAFETY: by the caller's promise the kernel writes to `bytes`, which we have borrowed.
        unsafe { self.ring_of(buffer)?.run(&read.offset(offset.unwrap_or(u64::MAX)).build()) }
    }

    fn ring_of(&self, buffer: &FixedBuffer) -> Result<&OwnRing, RegistrarError> {
        let state = self.inherited_or_ours();
        let why = match &state.own {
            None => "the ring is the caller's: submit there, with the buffer's index",
            Some(ring) if state.table.is_ours() && state.table.holds(buffer) => return Ok(ring),
            Some(_) => "the buffer belongs to another ring, or to the parent of a fork",
        };
        Err(RegistrarError::new(libc::EINVAL, why))
    }

    fn inherited_or_ours(&self) -> &State {
        self.state.get().expect("only `drop` empties it")
    }

    fn table(&self) -> Result<&Table, RegistrarError> {
        let seen = self.inherited_or_ours();
        if seen.table.is_ours() {
            return Ok(&seen.table);
        }
        if seen.own.is_none() {
            return Err(RegistrarError::forked("the io_uring is the parent's"));
        }
        let fresh = State::with_own_ring(self.slots)?.boxed()?;
        Ok(&self.state.succeed(Some(seen), fresh).table)
    }
}

/// Strips a pointer's tag, because the kernel compares it with a registered range that has none.
fn address(start: *const u8) -> *mut u8 {
    AddrRange::saturating(start as usize, 0).start() as *mut u8
}

/// A longer transfer is cut short, as by `write`.
fn length(bytes: &[u8]) -> u32 {
    bytes.len().try_into().unwrap_or(u32::MAX)
}

impl Registrar for Uring {
    type Key = FixedBuffer;

    fn register(&self, request: &Request) -> Result<FixedBuffer, RegistrarError> {
        if !request.location().kind.is_host() {
            return Err(RegistrarError::new(libc::EOPNOTSUPP, "io_uring pins only host memory"));
        }
        self.table()?.pin(request.range())
    }

    fn deregister(&self, key: FixedBuffer) -> Result<(), RegistrarError> {
        let table = &self.inherited_or_ours().table;
        if !table.is_ours() {
            return Err(RegistrarError::forked("the buffer is the parent's"));
        }
        table.unpin(key)
    }

    /// A fixed buffer is always pinned for both reading and writing, so it has every right.
    fn capabilities(&self) -> Capabilities {
        let declared = Capabilities::new()
            .most_registrations(self.slots)
            .nested_rights()
            .unpin_at_fork()
            .pins_pages();
        // A request keeps its buffer's pages until it completes. On our own ring none is left running.
        let is_callers = self.inherited_or_ours().own.is_none();
        if is_callers { declared.lingering_transfers() } else { declared }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        if !self.inherited_or_ours().table.is_ours() {
            // Dropping the parent's table would empty the parent's slots.
            self.state.replace(None);
        }
    }
}

impl fmt::Debug for Uring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uring").field("slots", &self.slots).finish_non_exhaustive()
    }
}
