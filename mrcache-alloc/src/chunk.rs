//! Chunks of registered memory, and the pieces that are cut from them.

use crate::error::{Error, no_memory};
use crate::units::{Run, Units};
use mrcache::{Access, AddrRange, Cache, Handle, Registrar};
use mrcache_huge::OwnMapping;
use mrcache_process::{fork_moves_pinned_pages, heap};
use std::sync::Arc;

/// Chunks are aligned to this, and are multiples of it.
pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// A chunk counts either in the first of these units, or in the second.
pub(crate) const FINE: usize = 256;
pub(crate) const PAGE: usize = 4096;
/// A chunk has no more units than this, unless it is for a large buffer.
const SHARED_UNITS: usize = 16384;

/// A length as the chunks count it.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) unit: usize,
    pub(crate) count: usize,
}

impl Size {
    #[inline]
    pub(crate) fn of(len: usize) -> Self {
        match len.div_ceil(FINE) {
            count if count < PAGE / FINE => Self { unit: FINE, count },
            _ => Self { unit: PAGE, count: len.div_ceil(PAGE) },
        }
    }

    /// The length of the smallest chunk that has room for it, which is at most a sixteenth more.
    pub(crate) fn smallest_chunk(self) -> Option<usize> {
        Some((Units::enough_for(self.count)? * self.unit).next_multiple_of(HUGE_PAGE))
    }

    /// The length of the largest chunk that several buffers of this size share.
    pub(crate) fn largest_shared_chunk(self) -> usize {
        self.unit * SHARED_UNITS
    }
}

pub(crate) struct Chunk<R: Registrar> {
    // Fields are dropped in order, so the handle goes before the memory. A `Pool` would deregister
    // on the allocator's thread, which forks and exits do not wait for as they do for the cache's.
    pub(crate) handle: Handle<R>,
    memory: OwnMapping,
    cache: Arc<Cache<R>>,
}

impl<R: Registrar> Chunk<R> {
    fn new(cache: &Arc<Cache<R>>, access: Access, len: usize) -> Result<Self, Error> {
        let memory = OwnMapping::new(len, HUGE_PAGE).map_err(Error::System)?;
        // The parent must keep the pages that the chunk's key names.
        if fork_moves_pinned_pages() {
            memory.wipe_on_fork();
        }
        let handle = cache.acquire_addr(memory.range().start(), len, access);
        Ok(Self {
            handle: handle.map_err(Error::Register)?.canonical(),
            memory,
            cache: cache.clone(),
        })
    }

    pub(crate) fn range(&self) -> AddrRange {
        self.memory.range()
    }
}

impl<R: Registrar> Drop for Chunk<R> {
    /// The cache may have no monitor that would hear of the unmapping.
    fn drop(&mut self) {
        self.cache.invalidate(self.range());
    }
}

/// A part of a chunk that has been handed out.
pub(crate) struct Piece<R: Registrar> {
    pub(crate) addr: usize,
    pub(crate) chunk: Arc<Chunk<R>>,
    run: Run,
}

/// A chunk with its free space.
pub(crate) struct Space<R: Registrar> {
    pub(crate) chunk: Arc<Chunk<R>>,
    pub(crate) unit: usize,
    free: Units,
    pieces: usize,
    /// Whether a piece has come or gone since this was last cleared.
    pub(crate) is_recent: bool,
}

impl<R: Registrar> Space<R> {
    /// Maps and registers a chunk.
    pub(crate) fn new(
        cache: &Arc<Cache<R>>,
        access: Access,
        len: usize,
        unit: usize,
    ) -> Result<Self, Error> {
        let free = Units::new(len / unit).map_err(no_memory)?;
        let chunk = heap::arc(Chunk::new(cache, access, len)?).map_err(no_memory)?;
        Ok(Self { chunk, unit, free, pieces: 0, is_recent: true })
    }

    pub(crate) fn len(&self) -> usize {
        self.chunk.range().len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pieces == 0
    }

    pub(crate) fn take(&mut self, size: Size) -> Option<Piece<R>> {
        // One small buffer must not keep a very large chunk from being given back.
        let largest = size.largest_shared_chunk().max(8 * size.count * size.unit);
        if size.unit != self.unit || self.len() > largest {
            return None;
        }
        let run = self.free.take(size.count)?;
        (self.pieces, self.is_recent) = (self.pieces + 1, true);
        let addr = self.chunk.range().start() + self.free.position(&run) * self.unit;
        Some(Piece { addr, chunk: self.chunk.clone(), run })
    }

    pub(crate) fn put_back(&mut self, piece: Piece<R>) {
        self.free.put_back(piece.run);
        (self.pieces, self.is_recent) = (self.pieces - 1, true);
    }
}
