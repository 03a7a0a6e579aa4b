//! Buffers that a device may still be using, kept until their registration has ended.
#![expect(unsafe_code, reason = "it is a stack of boxes that any thread may add to")]

use mrcache_process::heap;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{iter, mem, ptr};

struct Node {
    below: *mut Node,
    buffer: Box<dyn Send>,
}

/// What is not taken out is leaked.
#[derive(Default)]
pub(crate) struct KeptBuffers(AtomicPtr<Node>);

impl KeptBuffers {
    /// Leaks the buffer if there is no memory to keep it.
    pub(crate) fn add<B: Send + 'static>(&self, buffer: B) {
        let (Ok(for_node), Ok(for_buffer)) = (heap::room(), heap::room::<B>()) else {
            return mem::forget(buffer);
        };
        let buffer: Box<B> = Box::write(for_buffer, buffer);
        let node = Node { below: ptr::null_mut(), buffer };
        let node = Box::into_raw(Box::write(for_node, node));
        _ = self.0.fetch_update(Release, Relaxed, |top| {
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { (*node).below = top };
            Some(node)
        });
    }

    /// Empties it, for a caller beside whom nobody adds. What that leaves in the iterator is leaked.
    #[inline]
    pub(crate) fn take(&self) -> impl Iterator<Item = Box<dyn Send>> {
        let mut top = self.0.load(Acquire);
        // Nearly always there is none, and an exchange would slow every eviction.
        if !top.is_null() {
            top = self.0.swap(ptr::null_mut(), Acquire);
        }
        iter::from_fn(move || {
            // SAFETY: each node came from a box, and the swap has made them all ours.
            let node = (!top.is_null()).then(|| unsafe { Box::from_raw(top) })?;
            top = node.below;
            Some(node.buffer)
        })
    }
}
