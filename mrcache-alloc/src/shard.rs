//! Lists of freed small buffers, which keep threads off the heap's lock.
//!
//! A thread allocates from the shard that its address picks. A buffer goes back to the shard that
//! it came from, so a thread whose buffers another one frees still finds them.
//!
//! A locked instruction can cost more than `malloc`, so allocating and freeing take one each: the
//! lock is released by a plain store, and a record keeps its count of the shard while it is listed.

use crate::chunk::{FINE, PAGE, Piece, Size};
use crate::heap::Heap;
use mrcache::Registrar;
use mrcache_process::{generation, is_generation, nap};
use std::sync::Arc;
use std::time::Duration;
use std::{hint, mem};
use try_lock::{Locked, TryLock};

/// There is a list for each number of fine units below a page, and for each of 1 to 32 pages.
const LISTS: usize = PAGE / FINE + 32;
/// The most that one list keeps.
const LIST_BYTES: usize = 256 << 10;

/// The record of a buffer.
pub(crate) struct Record<R: Registrar> {
    pub(crate) piece: Piece<R>,
    pub(crate) len: usize,
    /// Where it goes when it is freed. Closing the shard ends the circle that a listed record makes.
    pub(crate) shard: Arc<Shard<R>>,
    pub(crate) next: Option<Box<Self>>,
}

struct List<R: Registrar> {
    first: Option<Box<Record<R>>>,
    bytes: usize,
}

struct Lists<R: Registrar> {
    by_size: [List<R>; LISTS],
    is_closed: bool,
}

pub(crate) struct Shard<R: Registrar> {
    lists: TryLock<Lists<R>>,
    heap: Arc<Heap<R>>,
    generation: u64,
}

impl<R: Registrar> Record<R> {
    #[inline]
    pub(crate) fn free(mut self: Box<Self>) {
        // A forked child may have inherited any of the locks, and the chunk is its parent's.
        if !is_generation(self.shard.generation) {
            return mem::forget(self);
        }
        // SAFETY: the record keeps the shard alive. Once it is listed, nobody can drop it before
        // the store that unlocks, which is the last use of this reference.
        let lists = unsafe { &(*Arc::as_ptr(&self.shard)).lists };
        let (size, mut lists) = (Size::of(self.len), lock(lists));
        let limit = if lists.is_closed { 0 } else { LIST_BYTES };
        if let Some(list) = lists.of(size).filter(|list| list.bytes < limit) {
            self.next = list.first.take();
            list.first = Some(self);
            list.bytes += size.count * size.unit;
        } else {
            drop(lists);
            self.shard.heap.put_back(self.piece);
        }
    }
}

impl<R: Registrar> Lists<R> {
    #[inline]
    fn of(&mut self, size: Size) -> Option<&mut List<R>> {
        let skipped = if size.unit == FINE { 0 } else { PAGE / FINE - 1 };
        self.by_size.get_mut(skipped + size.count)
    }
}

impl<R: Registrar> Shard<R> {
    pub(crate) fn new(heap: Arc<Heap<R>>) -> Self {
        let lists = Lists { by_size: empty_lists(), is_closed: false };
        Self { lists: TryLock::new(lists), heap, generation: generation() }
    }

    #[inline]
    pub(crate) fn reuse(&self, len: usize) -> Option<Box<Record<R>>> {
        let (size, mut lists) = (Size::of(len), lock(&self.lists));
        let list = lists.of(size)?;
        let mut record = list.first.take()?;
        list.first = record.next.take();
        list.bytes -= size.count * size.unit;
        record.len = len;
        Some(record)
    }

    /// Gives all that is listed back to the heap.
    pub(crate) fn flush(&self) {
        let lists = mem::replace(&mut lock(&self.lists).by_size, empty_lists());
        for List { mut first, .. } in lists {
            while let Some(record) = first {
                first = record.next;
                self.heap.put_back(record.piece);
            }
        }
    }

    /// From now on it lists nothing.
    pub(crate) fn close(&self) {
        lock(&self.lists).is_closed = true;
        self.flush();
    }
}

#[inline]
fn lock<T>(lists: &TryLock<T>) -> Locked<'_, T> {
    lists.try_lock().unwrap_or_else(|| wait_for(lists))
}

/// The lock is held for a few instructions, so a holder that outlasts the spins is not running.
#[cold]
fn wait_for<T>(lists: &TryLock<T>) -> Locked<'_, T> {
    loop {
        for _ in 0..100 {
            hint::spin_loop();
            if let Some(locked) = lists.try_lock() {
                return locked;
            }
        }
        nap(Duration::from_micros(10));
    }
}

fn empty_lists<R: Registrar>() -> [List<R>; LISTS] {
    [const { List { first: None, bytes: 0 } }; LISTS]
}
