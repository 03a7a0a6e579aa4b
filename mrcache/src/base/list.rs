//! A queue threaded through its items, so that nothing can overflow or fail to allocate.

use crate::base::link::Link;
use std::sync::atomic::Ordering::Relaxed;

/// An item that lives for ever and is on at most one list at a time.
pub(crate) trait Linked: Sized + Sync + 'static {
    /// The item after this one. Only the list that has the item reads it.
    fn link(&self) -> &Link<Self>;

    fn next(&self) -> Option<&'static Self> {
        self.link().load(Relaxed)
    }

    fn set_next(&self, next: Option<&'static Self>) {
        self.link().store(next, Relaxed);
    }
}

pub(crate) struct List<T: Linked> {
    ends: Option<(&'static T, &'static T)>,
    len: usize,
}

impl<T: Linked> Default for List<T> {
    fn default() -> Self {
        Self { ends: None, len: 0 }
    }
}

impl<T: Linked> List<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn push_back(&mut self, item: &'static T) {
        let first = self.ends.map_or(item, |(first, last)| {
            last.set_next(Some(item));
            first
        });
        (self.ends, self.len) = (Some((first, item)), self.len + 1);
    }

    pub(crate) fn pop_front(&mut self) -> Option<&'static T> {
        let (first, last) = self.ends?;
        self.len -= 1;
        self.ends = first.next().filter(|_| self.len > 0).map(|next| (next, last));
        Some(first)
    }
}
