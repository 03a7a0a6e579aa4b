//! Lists of freed small buffers, which keep threads off the heap's lock.
//!
//! A thread allocates from the shard that its address picks. A buffer goes back to the shard that
//! it came from, so a thread whose buffers another one frees still finds them.

use crate::chunk::{FINE, PAGE, Piece, Size};
use crate::heap::Heap;
use mrcache::Registrar;
use mrcache_process::{generation, is_generation, lock};
use std::mem;
use std::sync::{Arc, Mutex};

/// There is a list for each number of fine units below a page, and for each of 1 to 32 pages.
const LISTS: usize = PAGE / FINE + 32;
/// The most that one list keeps.
const LIST_BYTES: usize = 256 << 10;

/// The record of a buffer.
pub(crate) struct Record<R: Registrar> {
    pub(crate) piece: Piece<R>,
    pub(crate) len: usize,
    /// Where it goes when it is freed. A record on a list has none.
    pub(crate) shard: Option<Arc<Shard<R>>>,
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
    lists: Mutex<Lists<R>>,
    heap: Arc<Heap<R>>,
    generation: u64,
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
        Self { lists: lists.into(), heap, generation: generation() }
    }

    #[inline]
    pub(crate) fn reuse(&self, size: Size) -> Option<Box<Record<R>>> {
        let mut lists = lock(&self.lists);
        let list = lists.of(size)?;
        let mut record = list.first.take()?;
        list.first = record.next.take();
        list.bytes -= size.count * size.unit;
        Some(record)
    }

    #[inline]
    pub(crate) fn free(&self, mut record: Box<Record<R>>) {
        // A forked child may have inherited any of the locks, and the chunk is its parent's.
        if !is_generation(self.generation) {
            return mem::forget(record);
        }
        let (size, mut lists) = (Size::of(record.len), lock(&self.lists));
        let limit = if lists.is_closed { 0 } else { LIST_BYTES };
        if let Some(list) = lists.of(size).filter(|list| list.bytes < limit) {
            record.next = list.first.take();
            list.first = Some(record);
            list.bytes += size.count * size.unit;
        } else {
            drop(lists);
            self.heap.put_back(record.piece);
        }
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

fn empty_lists<R: Registrar>() -> [List<R>; LISTS] {
    [const { List { first: None, bytes: 0 } }; LISTS]
}
