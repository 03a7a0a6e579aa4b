//! The current list of one kind of subscriber, which each change replaces as a whole.
//!
//! The dispatch thread reads it through `arc-swap`, and so may keep a list for as long as its
//! callbacks take. The event path may neither lock nor free, so it reads a plain pointer to the same
//! list as one of the [`event_readers`], and a writer waits for those before it lets go of a list.
//!
//! Unsubscribing only closes a member. Once half of the members are closed, the list is rebuilt.

use super::intervals::Intervals;
use super::member::Member;
use crate::AddrRange;
use arc_swap::ArcSwapAny;
use mrcache_process::Reading;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{PerProcess, Turns, event_readers, outwait_forks};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, RwLock};

pub(super) type List<S> = Intervals<Arc<Member<S>>>;

/// `arc-swap`'s default strategy keeps a `thread_local!` with a destructor. glibc registers that
/// under the dynamic loader's lock, which a constructor holds while it waits for delivery, and
/// allocates for it, which gives the thread an arena of 64 MiB. This strategy needs neither.
type Swapped<S> = ArcSwapAny<Option<Arc<List<S>>>, RwLock<()>>;

pub(super) struct Index<S> {
    /// Null, or an `Arc` that the index owns.
    on_event_path: AtomicPtr<List<S>>,
    /// A fork may copy its lock while that is held, so a child makes its own.
    swapped: PerProcess<Swapped<S>>,
    /// Null, or an `Arc` of an old list that the dispatch thread has left for a writer to drop.
    handed_back: AtomicPtr<List<S>>,
    writers: Turns,
    /// About how many of the list's members are closed.
    closed: AtomicUsize,
}

/// A subscriber's place in an [`Index`].
pub(super) struct Place<S> {
    member: Arc<Member<S>>,
    /// Room for a rebuilt list, so that leaving needs no allocation which could abort the process.
    spare: Arc<List<S>>,
}

impl<S> Index<S> {
    pub(super) const fn new() -> Self {
        Self {
            on_event_path: AtomicPtr::new(null_mut()),
            swapped: PerProcess::new(),
            handed_back: AtomicPtr::new(null_mut()),
            writers: Turns::new(),
            closed: AtomicUsize::new(0),
        }
    }

    /// The list, for one of the [`event_readers`].
    #[inline(always)]
    pub(super) fn read<'a>(&'a self, _: &'a Reading<'_>) -> Option<&'a List<S>> {
        // SAFETY: null, or a list that is kept until the readers that could find it have left.
        unsafe { self.on_event_path.load(Acquire).as_ref() }
    }

    /// Readies [`load`](Self::load) in this process.
    pub(super) fn share(&self) -> Result<(), NoMemory> {
        let swapped = self.swapped.get()?;
        self.writers.take(|| swapped.store(self.current()));
        Ok(())
    }

    /// The list, to keep for any length of time.
    pub(super) fn load(&self) -> Option<Arc<List<S>>> {
        self.swapped.peek()?.load_full()
    }

    /// Lets go of a list from [`load`](Self::load), and frees nothing: at a thread's first `free`,
    /// glibc may reserve 64 MiB for it.
    pub(super) fn hand_back(&self, list: Arc<List<S>>) {
        self.writers.take(|| {
            if Arc::as_ptr(&list) == self.on_event_path.load(Acquire) {
                drop(list);
            } else {
                // The writer that has replaced the list since its loading has emptied this place.
                self.handed_back.store(Arc::into_raw(list).cast_mut(), Relaxed);
            }
        });
    }

    pub(super) fn add(&self, range: AddrRange, subscriber: S) -> Result<Place<S>, NoMemory> {
        let member = heap::arc(Member::new(subscriber))?;
        let (room, spare) = (heap::arc(List::default())?, heap::arc(List::default())?);
        self.replace(room, |old| List::with(old, range, Arc::clone(&member)).map(Some))?;
        Ok(Place { member, spare })
    }

    /// Closes a member, and waits until the event path has left it. `wait` then waits for the
    /// dispatch thread, if the caller can.
    pub(super) fn remove(&self, Place { member, spare }: Place<S>, wait: impl FnOnce(&Member<S>)) {
        member.close();
        // Without memory the closed members stay, which only costs time.
        let _ = self.replace(spare, |old| {
            let closed = self.closed.fetch_add(1, Relaxed) + 1;
            let Some(old) = old.filter(|old| 2 * closed >= old.len()) else { return Ok(None) };
            let rebuilt = old.only(|member| member.is_open())?;
            self.closed.store(0, Relaxed);
            Ok(Some(rebuilt))
        });
        wait(&member);
        // SAFETY: it is closed, `replace` has waited for the event path, and its place is gone.
        drop(unsafe { member.take() });
    }

    /// Puts the list that `change` returns, if any, into `room` and in place of the current one.
    /// In any case it then waits for the event path's readers, and for forks.
    fn replace(
        &self,
        mut room: Arc<List<S>>,
        change: impl FnOnce(Option<&Arc<List<S>>>) -> Result<Option<List<S>>, NoMemory>,
    ) -> Result<(), NoMemory> {
        let old = self.writers.take(|| {
            let Some(list) = change(self.current().as_ref())? else { return Ok(None) };
            *Arc::get_mut(&mut room).ok_or(NoMemory)? = list;
            let new = (room.len() > 0).then_some(room);
            let raw = new.clone().map_or(null_mut(), |new| Arc::into_raw(new).cast_mut());
            outwait_forks();
            // The dispatch thread has the list before any event is queued on its account.
            self.swapped.peek().inspect(|swapped| swapped.store(new));
            let old =
                [self.on_event_path.swap(raw, Release), self.handed_back.swap(null_mut(), Relaxed)];
            // SAFETY: the index owned these `Arc`s, and hands them over.
            Ok(Some(old.map(|old| (!old.is_null()).then(|| unsafe { Arc::from_raw(old) }))))
        });
        event_readers().wait();
        outwait_forks();
        old.map(drop)
    }

    /// Returns a share of the current list. The caller must have the writers' turn.
    fn current(&self) -> Option<Arc<List<S>>> {
        let raw = self.on_event_path.load(Acquire);
        // SAFETY: the index owns this `Arc`, and only a writer takes it out.
        (!raw.is_null()).then(|| Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(raw) })))
    }
}
