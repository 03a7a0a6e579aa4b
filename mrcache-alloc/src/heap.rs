//! All of an allocator's chunks, under one lock.
//!
//! The lock is never held across the cache, so never across the registrar: a chunk is made before
//! it is listed, and is dropped after it has been taken off the list.

use crate::chunk::{Chunk, HUGE_PAGE, Piece, Size, Space};
use crate::error::{Error, no_memory};
use mrcache::{Access, Cache, Registrar};
use mrcache_process::heap::NoMemory;
use mrcache_process::lock;
use std::sync::{Arc, Mutex};

pub(crate) struct Heap<R: Registrar> {
    cache: Arc<Cache<R>>,
    access: Access,
    state: Mutex<State<R>>,
}

struct State<R: Registrar> {
    /// The smallest come first, so that the large ones are the first to fall empty.
    spaces: Vec<Space<R>>,
    /// The bytes of all chunks, with those that are being made.
    reserved: usize,
    being_made: usize,
    is_closed: bool,
}

/// How much a new chunk has beyond what its first buffer needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Growth {
    /// Enough to add half to what there is, so that chunks stay few.
    Ample,
    Least,
}

fn order<R: Registrar>(chunk: &Chunk<R>) -> (usize, usize) {
    (chunk.range().len(), chunk.range().start())
}

impl<R: Registrar> Heap<R> {
    pub(crate) fn new(cache: Arc<Cache<R>>, access: Access) -> Self {
        let state = State { spaces: Vec::new(), reserved: 0, being_made: 0, is_closed: false };
        Self { cache, access, state: state.into() }
    }

    pub(crate) fn reserved(&self) -> usize {
        lock(&self.state).reserved
    }

    pub(crate) fn is_growing(&self) -> bool {
        lock(&self.state).being_made > 0
    }

    /// Takes a piece from the chunks that there are.
    pub(crate) fn take(&self, size: Size) -> Option<Piece<R>> {
        lock(&self.state).spaces.iter_mut().find_map(|space| space.take(size))
    }

    /// Takes a piece of `len` bytes from a new chunk.
    pub(crate) fn grow(
        &self,
        len: usize,
        growth: Growth,
        max_bytes: usize,
    ) -> Result<Piece<R>, Error> {
        let (size, mut state) = (Size::of(len), lock(&self.state));
        let room = max_bytes.saturating_sub(state.reserved);
        let full = Error::Full { len, reserved: state.reserved, max_bytes };
        let least = size.smallest_chunk().filter(|least| *least <= room).ok_or(full)?;
        let ample = (state.reserved / 2).min(room / 2).min(size.largest_shared_chunk());
        let extra = if growth == Growth::Ample { ample / HUGE_PAGE * HUGE_PAGE } else { 0 };
        let (chunk_len, being_made) = (least.max(extra), state.being_made + 1);
        state.spaces.try_reserve(being_made).map_err(|_| no_memory(NoMemory))?;
        (state.reserved, state.being_made) = (state.reserved + chunk_len, being_made);
        drop(state);

        let made = Space::new(&self.cache, self.access, chunk_len, size.unit);
        let mut state = lock(&self.state);
        state.being_made -= 1;
        let mut space = made.inspect_err(|_| state.reserved -= chunk_len)?;
        let piece = space.take(size).expect("the chunk was made to fit");
        let place = state.spaces.partition_point(|it| order(&it.chunk) < order(&space.chunk));
        state.spaces.insert(place, space);
        Ok(piece)
    }

    pub(crate) fn put_back(&self, piece: Piece<R>) {
        let mut state = lock(&self.state);
        let place = state.spaces.partition_point(|it| order(&it.chunk) < order(&piece.chunk));
        state.spaces[place].put_back(piece);
        if state.is_closed && state.spaces[place].is_empty() {
            drop(state);
            self.close();
        }
    }

    /// Gives back each empty chunk that `is_chosen`.
    pub(crate) fn release_empty(&self, is_chosen: impl Fn(&Space<R>) -> bool) {
        let unlist = || {
            let mut state = lock(&self.state);
            let place = state.spaces.iter().rposition(|it| it.is_empty() && is_chosen(it))?;
            state.reserved -= state.spaces[place].len();
            Some(state.spaces.remove(place))
        };
        std::iter::from_fn(unlist).for_each(drop);
    }

    /// Gives back the chunks that have been empty since the last call.
    pub(crate) fn release_idle(&self) {
        self.release_empty(|space| !space.is_recent);
        lock(&self.state).spaces.iter_mut().for_each(|space| space.is_recent = false);
    }

    /// Gives back the empty chunks. From now on a chunk goes with its last buffer.
    pub(crate) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.release_empty(|_| true);
        // Otherwise they would stay pinned until the cache's next miss. It counts a failure.
        if !self.cache.config().has_background() {
            _ = self.cache.reclaim();
        }
    }
}
