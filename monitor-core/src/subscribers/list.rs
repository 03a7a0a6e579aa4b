//! The list of subscribers: an immutable set behind an `Arc`, which each change swaps for another.
//! A forked child inherits it.
//!
//! The event path may neither lock nor free, so it borrows the set as one of the [`event_readers`],
//! and a writer waits for those before it lets go of an old set. The dispatch thread clones the
//! `Arc`, and so may keep a set for as long as its callbacks take.
//!
//! This is what `arc-swap` does, but its `load` uses thread-local storage and may allocate, which the
//! event path must not. The `Arc` is `triomphe`'s, whose allocation can fail without aborting:
//! `acquire` subscribes again in a forked child.
//!
//! Unsubscribing only closes a member. Once half of the members are closed, the set is rebuilt.

use super::inline::InlineSubscriber;
use super::intervals::Intervals;
use super::member::Member;
use crate::{AddrRange, Event};
use mrcache_process::heap::NoMemory;
use mrcache_process::{Reading, Turns, event_readers, outwait_forks};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use triomphe::{Arc, ArcBorrow};

pub(super) type Inline = Box<dyn InlineSubscriber>;
pub(super) type Callback = Box<dyn Fn(Event) + Send + Sync>;
pub(super) type Set<S> = Intervals<Arc<Member<S>>>;

/// The subscribers that run on the event path.
pub(super) static INLINE: List<Inline> = List::new();
/// Those that run on the dispatch thread. The event path only has to find one of them.
pub(super) static ORDINARY: List<Callback> = List::new();

pub(super) struct List<S> {
    /// Null, or an `Arc` that the list owns.
    current: AtomicPtr<Set<S>>,
    writers: Turns,
    /// About how many of the set's members are closed.
    closed: AtomicUsize,
}

impl<S> List<S> {
    const fn new() -> Self {
        Self {
            current: AtomicPtr::new(null_mut()),
            writers: Turns::new(),
            closed: AtomicUsize::new(0),
        }
    }

    /// The set, for one of the [`event_readers`].
    #[inline(always)]
    pub(super) fn read<'a>(&'a self, _: &'a Reading<'_>) -> Option<&'a Set<S>> {
        // SAFETY: null, or a set that is kept until the readers that could find it have left.
        unsafe { self.current.load(Acquire).as_ref() }
    }

    /// The set, to keep for any length of time.
    pub(super) fn load(&self) -> Option<Arc<Set<S>>> {
        let _reading = event_readers().enter();
        let raw = self.current.load(Acquire);
        // SAFETY: it is from `into_raw`, and the list's share is kept until we have left.
        (!raw.is_null()).then(|| unsafe { ArcBorrow::from_ptr(raw) }.clone_arc())
    }

    pub(super) fn add(&self, range: AddrRange, subscriber: S) -> Result<Arc<Member<S>>, NoMemory> {
        let member = Arc::try_new(Member::new(subscriber)).or(Err(NoMemory))?;
        self.replace(|old| Set::with(old, range, member.clone()).map(Some))?;
        Ok(member)
    }

    /// Closes a member, and waits until the event path has left it. `wait` then waits for the
    /// dispatch thread, if the caller can.
    pub(super) fn remove(&self, member: Arc<Member<S>>, wait: impl FnOnce(&Member<S>)) {
        member.close();
        // Without memory the closed members stay, which only costs time.
        let _ = self.replace(|old| {
            let closed = self.closed.fetch_add(1, Relaxed) + 1;
            let Some(old) = old.filter(|old| 2 * closed >= old.len()) else { return Ok(None) };
            let rebuilt = old.only(|member| member.is_open())?;
            self.closed.store(0, Relaxed);
            Ok(Some(rebuilt))
        });
        wait(&member);
        // SAFETY: it is closed, `replace` has waited for the event path, and its subscription is gone.
        drop(unsafe { member.take() });
    }

    /// Puts the set that `change` returns, if any, in place of the current one. In any case it then
    /// waits for the event path's readers, and for the kernel to finish a fork.
    fn replace(
        &self,
        change: impl FnOnce(Option<&Arc<Set<S>>>) -> Result<Option<Set<S>>, NoMemory>,
    ) -> Result<(), NoMemory> {
        let old = self.writers.take(|| {
            let Some(new) = change(self.load().as_ref())? else { return Ok(None) };
            let new = (new.len() > 0).then(|| Arc::try_new(new)).transpose().or(Err(NoMemory))?;
            outwait_forks();
            let new = new.map_or(null_mut(), |new| Arc::into_raw(new).cast_mut());
            let old = self.current.swap(new, Release);
            // SAFETY: the list owned this `Arc`, and hands it over.
            Ok((!old.is_null()).then(|| unsafe { Arc::from_raw(old) }))
        });
        event_readers().wait();
        outwait_forks();
        old.map(drop)
    }
}
