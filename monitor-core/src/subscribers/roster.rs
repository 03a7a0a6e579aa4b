//! The lists of this process's subscribers. A forked child inherits them.

use super::chain::{Chain, Node};
use super::index::Index;
use super::inline::InlineSubscriber;
use crate::{AddrRange, Event};
use mrcache_process::Reading;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::sync::AtomicPtr;
use mrcache_process::{Turns, event_readers, outwait_forks};
use std::ptr::{NonNull, null_mut};

pub(super) type Inline = Box<dyn InlineSubscriber>;
pub(super) type Callback = Box<dyn Fn(Event) + Send + Sync>;

/// The inline subscribers to everything, such as caches, and the first few to less. A short chain
/// is quicker to walk than an index is to search. Joining it also cannot abort the process when
/// memory is short, which matters because `acquire` opens a cache anew in a forked child.
static CHAINED: Chain<(AddrRange, Inline)> = Chain(AtomicPtr::new(null_mut()));
static CHAIN_WRITERS: Turns = Turns::new();
const FEW: usize = 16;

/// The other inline subscribers.
pub(super) static INLINE: Index<Inline> = Index::new();
/// The subscribers that run on the dispatch thread.
pub(super) static ORDINARY: Index<Callback> = Index::new();

/// The chained subscribers, oldest first, for one of the [`event_readers`].
#[inline(always)]
pub(super) fn chained<'a>(
    reading: &'a Reading<'_>,
) -> impl Iterator<Item = &'a (AddrRange, Inline)> {
    CHAINED.items(reading)
}

/// A subscriber's place in the chain. Dropping it takes the subscriber out, and then drops that.
pub(super) struct Link(NonNull<Node<(AddrRange, Inline)>>);

// SAFETY: it owns a box, whose contents are `Send + Sync`.
unsafe impl Send for Link {}
// SAFETY: as above.
unsafe impl Sync for Link {}

impl Link {
    /// Whether a new subscriber to `range` belongs in the chain.
    pub(super) fn suits(range: AddrRange) -> bool {
        let reading = event_readers().enter();
        range == AddrRange::ALL
            || chained(&reading).filter(|(range, _)| *range != AddrRange::ALL).count() < FEW
    }

    pub(super) fn new(range: AddrRange, subscriber: Inline) -> Result<Self, NoMemory> {
        let node = NonNull::from(Box::leak(heap::boxed(Node::new((range, subscriber)))?));
        outwait_forks();
        // SAFETY: it is our turn, the node is new, and only `drop` frees it.
        CHAIN_WRITERS.take(|| unsafe { CHAINED.link(node) });
        Ok(Self(node))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: it is our turn, and our node.
        CHAIN_WRITERS.take(|| unsafe { CHAINED.unlink(self.0) });
        event_readers().wait();
        outwait_forks();
        // SAFETY: it is our box, which no reader can find any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
