//! A list that is read on the event path and changed off it. Readers never wait. Each change is
//! one store, and taking an item out allocates nothing.

use mrcache_process::Reading;
use mrcache_process::sync::AtomicPtr;
use std::iter;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};

/// The pointer is null, or leads to the first node. All the readers of one chain must enter the
/// same `Readers`, because that is what a writer waits for before it frees a node.
pub(crate) struct Chain<T>(pub(crate) AtomicPtr<Node<T>>);

pub(crate) struct Node<T> {
    rest: Chain<T>,
    item: T,
}

impl<T> Node<T> {
    pub(crate) fn new(item: T) -> Self {
        Self { rest: Chain(AtomicPtr::new(null_mut())), item }
    }
}

impl<T: Sync> Chain<T> {
    /// The nodes, oldest first.
    #[inline(always)]
    fn nodes(&self, _: &Reading<'_>) -> impl Iterator<Item = NonNull<Node<T>>> {
        let first = NonNull::new(self.0.load(Acquire));
        // SAFETY: a node is freed only after the readers that could find it have left.
        iter::successors(first, |node| NonNull::new(unsafe { node.as_ref() }.rest.0.load(Acquire)))
    }

    /// The items, oldest first.
    #[inline(always)]
    pub(crate) fn items<'a>(&self, reading: &'a Reading<'_>) -> impl Iterator<Item = &'a T>
    where
        T: 'a,
    {
        // SAFETY: as in `nodes`.
        self.nodes(reading).map(|node| &unsafe { node.as_ref() }.item)
    }

    /// Adds a node at the end.
    ///
    /// # Safety
    /// The caller is the only writer. The node is new, and stays until it has been unlinked and
    /// the readers of that moment have left.
    pub(crate) unsafe fn link(&self, node: NonNull<Node<T>>) {
        // SAFETY: the caller's promise.
        unsafe { self.replace(null_mut(), node.as_ptr()) }
    }

    /// Takes a node out. It goes on leading its readers to the rest. In a forked child it may be
    /// missing, if the fork copied its predecessor just before it was linked.
    ///
    /// # Safety
    /// The caller is the only writer, and the node is valid.
    pub(crate) unsafe fn unlink(&self, node: NonNull<Node<T>>) {
        // SAFETY: the caller's promise.
        unsafe { self.replace(node.as_ptr(), node.as_ref().rest.0.load(Acquire)) }
    }

    /// # Safety
    /// The caller is the only writer.
    unsafe fn replace(&self, old: *mut Node<T>, new: *mut Node<T>) {
        // SAFETY: null, or a linked node, which only we could unlink.
        let rest = |chain: &&Self| unsafe { chain.0.load(Acquire).as_ref() }.map(|node| &node.rest);
        iter::successors(Some(self), rest)
            .find(|chain| chain.0.load(Acquire) == old)
            .inspect(|chain| chain.0.store(new, Release));
    }
}
