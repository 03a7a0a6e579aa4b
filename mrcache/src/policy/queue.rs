//! Queues threaded through their entries, so that nothing can overflow or fail to allocate. An
//! entry is in at most one, and can leave it from the middle.

use crate::index::Entry;
use crate::record::QueueName;
use std::iter;

pub(super) fn is_in_a_queue(entry: &Entry) -> bool {
    entry.record().links.queue.get().is_some()
}

pub(super) struct Queue {
    name: QueueName,
    first: Option<&'static Entry>,
    last: Option<&'static Entry>,
    len: usize,
    bytes: usize,
}

impl Queue {
    pub(super) fn new(name: QueueName) -> Self {
        Self { name, first: None, last: None, len: 0, bytes: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The sum of its entries' lengths.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn first(&self) -> Option<&'static Entry> {
        self.first
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        iter::successors(self.first, |entry| entry.record().links.after.get())
    }

    #[inline]
    pub(super) fn push_back(&mut self, entry: &'static Entry) {
        self.insert(self.last, entry, None);
    }

    #[inline]
    pub(super) fn push_front(&mut self, entry: &'static Entry) {
        self.insert(None, entry, self.first);
    }

    #[inline]
    pub(super) fn pop_front(&mut self) -> Option<&'static Entry> {
        self.first.inspect(|entry| _ = self.remove(entry))
    }

    /// Takes the entry out, and returns whether it was in this queue.
    #[inline]
    pub(super) fn remove(&mut self, entry: &Entry) -> bool {
        let links = &entry.record().links;
        if links.queue.get() != Some(self.name) {
            return false;
        }
        links.queue.set(None);
        self.join(links.before.get(), links.after.get());
        (self.len, self.bytes) = (self.len - 1, self.bytes.wrapping_sub(entry.len()));
        true
    }

    #[inline]
    fn insert(
        &mut self,
        before: Option<&'static Entry>,
        entry: &'static Entry,
        after: Option<&'static Entry>,
    ) {
        debug_assert!(!is_in_a_queue(entry));
        entry.record().links.queue.set(Some(self.name));
        self.join(before, Some(entry));
        self.join(Some(entry), after);
        (self.len, self.bytes) = (self.len + 1, self.bytes.wrapping_add(entry.len()));
    }

    /// Makes two entries neighbours. `None` stands for an end of the queue.
    #[inline]
    fn join(&mut self, before: Option<&'static Entry>, after: Option<&'static Entry>) {
        match before {
            Some(before) => before.record().links.after.set(after),
            None => self.first = after,
        }
        match after {
            Some(after) => after.record().links.before.set(before),
            None => self.last = before,
        }
    }
}
