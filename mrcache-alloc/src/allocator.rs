//! The allocator as its user sees it, and the thread that gives idle memory back.

use crate::buffer::Buffer;
use crate::chunk::{Piece, Size};
use crate::error::{Error, no_memory};
use crate::heap::{Growth, Heap};
use crate::shard::{Record, Shard};
use mrcache::{Access, Cache, Registrar};
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{
    Bell, PerProcess, Thread, lock, shared_limit, this_thread, wait_at_most, with_stack_room,
};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const SHARD_BITS: u32 = 6;
/// How often the thread looks for idle chunks.
const PERIOD: Duration = Duration::from_secs(2);

/// Hands out [`Buffer`]s that are registered with one cache, all with the same rights.
///
/// Any number of threads may use it at once. Dropping it gives back its idle memory, and the rest
/// goes with the last buffer in it. In a forked child it starts again, empty.
pub struct Allocator<R: Registrar> {
    cache: Arc<Cache<R>>,
    access: Access,
    max_bytes: usize,
    running: PerProcess<Running<R>>,
}

struct Running<R: Registrar> {
    shared: Arc<Shared<R>>,
    thread: Mutex<Option<Thread>>,
}

/// What the allocator shares with its thread.
struct Shared<R: Registrar> {
    shards: Vec<Arc<Shard<R>>>,
    heap: Arc<Heap<R>>,
    bell: Bell,
    is_closed: AtomicBool,
}

impl<R: Registrar> Allocator<R> {
    /// An allocator whose buffers have these rights. It takes no memory before its first buffer.
    pub fn new(cache: Arc<Cache<R>>, access: Access) -> Self {
        let max_bytes = shared_limit(1).0.saturating_mul(2);
        Self { cache, access, max_bytes, running: PerProcess::new() }
    }

    /// Bounds the memory that it keeps registered, in use or not. `usize::MAX` means no bound.
    ///
    /// The default is half of the memory that the process may use, and at most its
    /// [lock limit](mrcache::lock_limit).
    #[must_use]
    pub fn with_max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// A buffer of `len` bytes, which are zeroes or what an earlier buffer has left.
    ///
    /// It is aligned to 256 bytes, and to 4,096 if it is that long. If no chunk has room, the call
    /// registers a new one.
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<Buffer<R>, Error> {
        let running = match self.running.peek() {
            Some(running) => running,
            None => self.start()?,
        };
        // Thread descriptors lie a stack apart, and the multiplication spreads them.
        let mixed = (this_thread() as u64 >> 12).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let shard = &running.shared.shards[(mixed >> (u64::BITS - SHARD_BITS)) as usize];
        let record = match shard.reuse(len) {
            Some(record) => record,
            None => self.new_record(running, shard, len)?,
        };
        Ok(Buffer::new(record))
    }

    /// Deregisters and unmaps each chunk that has no buffer in it.
    ///
    /// A thread does that by itself for chunks that have been idle for a few seconds, unless the
    /// cache has `background=off`.
    pub fn trim(&self) {
        if let Some(Running { shared, .. }) = self.running.peek() {
            shared.flush();
            shared.heap.release_empty(|_| true);
            // The cache counts a failure to deregister, and nobody could do more about it.
            _ = self.cache.reclaim();
        }
    }

    /// The bytes that it keeps registered now, in use or not.
    pub fn reserved_bytes(&self) -> usize {
        self.running.peek().map_or(0, |running| running.shared.heap.reserved())
    }

    #[cold]
    fn start(&self) -> Result<&Running<R>, Error> {
        self.running.get_or(|| Running::start(&self.cache, self.access)).map_err(no_memory)
    }

    #[inline(never)]
    fn new_record(
        &self,
        running: &Running<R>,
        shard: &Arc<Shard<R>>,
        len: usize,
    ) -> Result<Box<Record<R>>, Error> {
        let shared = &running.shared;
        if len == 0 {
            return Err(Error::ZeroLength);
        }
        let Some(chunk_len) = Size::of(len).smallest_chunk().filter(|it| *it <= self.max_bytes)
        else {
            let (reserved, max_bytes) = (shared.heap.reserved(), self.max_bytes);
            return Err(Error::Full { len, reserved, max_bytes });
        };
        let room = heap::room().map_err(no_memory)?;
        let piece = match shared.heap.take(Size::of(len)) {
            Some(piece) => piece,
            None => with_stack_room(|| self.grow(running, len, chunk_len))?,
        };
        Ok(Box::write(room, Record { piece, len, shard: shard.clone(), next: None }))
    }

    #[inline(never)] // With the miss that it makes, it needs more than a small stack has.
    fn grow(&self, running: &Running<R>, len: usize, chunk_len: usize) -> Result<Piece<R>, Error> {
        let (shared, heap, size) = (&running.shared, &running.shared.heap, Size::of(len));
        // Otherwise ever longer buffers would leave a trail of chunks.
        heap.release_empty(|space| space.unit == size.unit && space.len() < chunk_len);
        let grown = heap.grow(len, Growth::Ample, self.max_bytes).or_else(|_| {
            // The room may be in a chunk that another thread is making, or on a shard's lists.
            wait_at_most(Duration::from_secs(1), || !heap.is_growing());
            shared.flush();
            heap.take(size).ok_or(()).or_else(|()| {
                self.trim();
                heap.grow(len, Growth::Least, self.max_bytes)
                    .or_else(|error| heap.take(size).ok_or(error))
            })
        });
        if self.cache.config().has_background() {
            running.wake_thread();
        }
        grown
    }
}

impl<R: Registrar> fmt::Debug for Allocator<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator")
            .field("access", &self.access)
            .field("max_bytes", &self.max_bytes)
            .finish_non_exhaustive()
    }
}

impl<R: Registrar> Running<R> {
    fn start(cache: &Arc<Cache<R>>, access: Access) -> Result<Self, NoMemory> {
        let (chunks, mut shards) = (heap::arc(Heap::new(cache.clone(), access))?, Vec::new());
        for _ in 0..1 << SHARD_BITS {
            heap::push(&mut shards, heap::arc(Shard::new(chunks.clone()))?)?;
        }
        let (bell, is_closed) = Default::default();
        let shared = heap::arc(Shared { shards, heap: chunks, bell, is_closed })?;
        Ok(Self { shared, thread: Mutex::new(None) })
    }

    /// Starts it if there is none. If that fails, as beside a busy loader, the next call tries again.
    fn wake_thread(&self) {
        if let Ok(mut thread) = self.thread.try_lock()
            && thread.is_none()
        {
            let shared = self.shared.clone();
            *thread = Thread::spawn(c"mrcache-alloc", move || shared.release_idle_chunks()).ok();
        }
        self.shared.bell.ring();
    }
}

impl<R: Registrar> Drop for Running<R> {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.shared.bell.ring();
        lock(&self.thread).take().into_iter().for_each(Thread::join);
        self.shared.shards.iter().for_each(|shard| shard.close());
        self.shared.heap.close();
    }
}

impl<R: Registrar> Shared<R> {
    fn flush(&self) {
        self.shards.iter().for_each(|shard| shard.flush());
    }

    /// The body of the thread. It does not wake while there is no chunk.
    fn release_idle_chunks(&self) {
        let (is_closed, mut last) = (|| self.is_closed.load(SeqCst), Instant::now());
        while !is_closed() {
            if self.heap.reserved() == 0 {
                self.bell.sleep_unless(|| is_closed() || self.heap.reserved() > 0, None);
                last = Instant::now();
            } else if let Some(left) = PERIOD.checked_sub(last.elapsed()) {
                self.bell.sleep_unless(is_closed, Some(left));
            } else {
                self.flush();
                self.heap.release_idle();
                last = Instant::now();
            }
        }
    }
}
