//! The mapped files that a cache follows. Each has a slot with its addresses, a descriptor, and the
//! time at which it last changed.
//!
//! Whoever finds a later time first retires the entries on those addresses, and only then stores
//! it. So a hit that finds the stored time, and its entry still live, has the file's own pages.
//!
//! A descriptor keeps a deleted file alive, so unmapping shrinks the slot and at last closes it. That
//! is on the event path, so slots are read and changed without a lock. Every race errs the same
//! way: a hit on addresses that no slot has, or whose slot names another file, finds its entry stale.

use super::kind::FileId;
use super::proof::{self, Stamps, TOO_MANY, TOO_YOUNG};
use super::sys::{self, Ear, Hears, Identity, PathDescriptor};
use crate::{Error, Uncached, UncachedReason};
use monitor_core::{AddrRange, Cause, Event, Subscription, notify, subscribe_inline};
use mrcache_process::{Mapping, Published, heap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

const SLOTS: usize = 256;
const CLOSED: i32 = -1;
const NO_MEMORY: Uncached =
    UncachedReason::Unwatchable.because("there is no memory to follow the mapped file");

#[derive(Default)]
struct Slot {
    /// The slot is in use while its start is below its end.
    start: AtomicUsize,
    end: AtomicUsize,
    fd: AtomicI32,
    inode: AtomicU64,
    /// The device as the list of mappings has it, and as `fstat` has it.
    listed_device: AtomicU64,
    device: AtomicU64,
    stamp: AtomicI64,
    stamps_are_distinct: AtomicBool,
    stamps_may_be_seconds: AtomicBool,
}

impl Slot {
    fn range(&self) -> AddrRange {
        let start = self.start.load(SeqCst);
        AddrRange::saturating(start, self.end.load(SeqCst).saturating_sub(start))
    }

    fn file(&self) -> FileId {
        FileId { device: self.listed_device.load(SeqCst), inode: self.inode.load(SeqCst) }
    }

    fn identity(&self) -> Identity {
        (self.device.load(SeqCst), self.inode.load(SeqCst))
    }

    fn fill(&self, range: AddrRange, file: FileId, descriptor: PathDescriptor, stamps: Stamps) {
        self.end.store(0, SeqCst);
        self.device.store(descriptor.identity().0, SeqCst);
        self.listed_device.store(file.device, SeqCst);
        self.inode.store(file.inode, SeqCst);
        self.stamps_are_distinct.store(stamps.are_distinct, SeqCst);
        self.stamps_may_be_seconds.store(stamps.may_be_seconds, SeqCst);
        // No file has this stamp, so the first look retires what an earlier slot has left here.
        self.stamp.store(i64::MIN, SeqCst);
        self.fd.store(descriptor.into_raw(), SeqCst);
        self.start.store(range.start(), SeqCst);
        self.end.store(range.end(), SeqCst);
    }

    /// Retires the entries on the file if it has changed. Returns whether its next change will show.
    fn look(&self) -> bool {
        let before = sys::last_tick();
        let stamp = sys::time_of_change(self.fd.load(SeqCst), self.identity());
        if stamp == Some(self.stamp.load(SeqCst)) {
            return true;
        }
        notify(Event::new(self.range(), Cause::Discarded));
        let stamps = Stamps {
            are_distinct: self.stamps_are_distinct.load(SeqCst),
            may_be_seconds: self.stamps_may_be_seconds.load(SeqCst),
        };
        match stamp {
            Some(stamp) if stamps.is_final(stamp, before) => {
                self.stamp.store(stamp, SeqCst);
                return true;
            }
            Some(_) => {}
            // The program has closed the descriptor, so a miss must open another.
            None => self.end.store(0, SeqCst),
        }
        false
    }

    /// Gives up the addresses in `gone`, unless that would leave a hole.
    fn shrink(&self, gone: AddrRange) {
        let range = self.range();
        if range.overlaps(gone) {
            if gone.start() <= range.start() {
                self.start.fetch_max(gone.end(), SeqCst);
            } else if gone.end() >= range.end() {
                self.end.fetch_min(gone.start(), SeqCst);
            }
            if self.range().is_empty() {
                self.close();
            }
        }
    }

    fn close(&self) {
        let fd = self.fd.load(SeqCst);
        let claim = || self.fd.compare_exchange(fd, CLOSED, SeqCst, SeqCst).is_ok();
        if fd != CLOSED {
            drop(PathDescriptor::from_raw(fd, self.identity(), claim));
        }
    }
}

struct Table {
    slots: Vec<Slot>,
    /// No slot from this position on has ever been used.
    used: AtomicUsize,
}

impl Table {
    fn slots(&self) -> &[Slot] {
        self.slots.get(..self.used.load(SeqCst)).unwrap_or_default()
    }
}

impl Hears for Table {
    #[inline]
    fn is_listening(&self) -> bool {
        self.used.load(SeqCst) != 0
    }

    fn hear(&self, event: Event) {
        if matches!(event.cause(), Cause::Unmapped | Cause::Mapped) {
            self.slots().iter().for_each(|slot| slot.shrink(event.range()));
        }
    }
}

pub(super) struct Files {
    table: Arc<Table>,
    /// It is held to fill a slot, or to forget a descriptor.
    filling: Mutex<()>,
    /// It begins with the first file, so that the events of other programs pay nothing for it.
    subscription: Published<Subscription>,
}

impl Files {
    pub(super) fn new() -> Result<Self, Error> {
        let slots = (0..SLOTS).map(|_| Slot { fd: CLOSED.into(), ..Slot::default() });
        let table =
            heap::collect(slots).and_then(|slots| heap::arc(Table { slots, used: 0.into() }));
        let table = table.map_err(Error::no_memory)?;
        Ok(Self { table, filling: Mutex::new(()), subscription: Published::empty() })
    }

    fn listen(&self) -> Result<(), Uncached> {
        if self.subscription.get().is_none() {
            let subscription = subscribe_inline(AddrRange::ALL, Ear(self.table.clone())).ok();
            let subscription = subscription.and_then(|it| heap::boxed(it).ok());
            self.subscription.get_or_set(subscription.ok_or(NO_MEMORY)?);
        }
        Ok(())
    }

    /// Follows the `file` of a `mapping` that holds some of `pages`, for an entry on all of those.
    pub(super) fn follow(
        &self,
        mapping: &Mapping<'_>,
        file: FileId,
        pages: AddrRange,
    ) -> Result<(), Uncached> {
        if let Some(renewed) = self.renew(file, pages) {
            return renewed;
        }
        self.listen()?;
        let (descriptor, stamps) = proof::open(mapping)?;
        let filling = self.filling.lock().unwrap_or_else(PoisonError::into_inner);
        // A mapping that has grown keeps its old slot, and the new one takes only the rest.
        let whole = mapping.range.hull(pages);
        let (mut start, mut end) = (whole.start(), whole.end());
        let others = self.table.slots().iter().filter(|it| it.file() == file).map(Slot::range);
        let mut is_followed = false;
        for other in others.filter(|other| other.overlaps(whole)) {
            is_followed |= other.contains(pages);
            if other.end() <= pages.start() {
                start = start.max(other.end());
            } else if other.start() >= pages.end() {
                end = end.min(other.start());
            }
        }
        if !is_followed {
            let is_free = |slot: &Slot| slot.range().is_empty() && slot.fd.load(SeqCst) == CLOSED;
            let at = self.table.slots.iter().position(is_free).ok_or(TOO_MANY)?;
            self.table.used.fetch_max(at + 1, SeqCst);
            let range = AddrRange::saturating(start, end - start);
            self.table.slots[at].fill(range, file, descriptor, stamps);
        }
        drop(filling);
        self.renew(file, pages).unwrap_or(Err(TOO_YOUNG))
    }

    /// Readies the slot that follows `file` at `pages` for a new entry, if there is one.
    pub(super) fn renew(&self, file: FileId, pages: AddrRange) -> Option<Result<(), Uncached>> {
        let follows = |slot: &&Slot| slot.range().contains(pages) && slot.file() == file;
        let slot = self.table.slots().iter().find(follows)?;
        if slot.look() { Some(Ok(())) } else { follows(&slot).then_some(Err(TOO_YOUNG)) }
    }

    /// Looks at each file under `asked`. Returns `false` if some of `asked` is not followed.
    pub(super) fn confirm(&self, asked: AddrRange) -> bool {
        let slots = || self.table.slots().iter().filter(|slot| slot.range().overlaps(asked));
        let end_of_slot_at = |addr: usize| {
            let first = AddrRange::saturating(addr, 1);
            slots().map(Slot::range).find(|range| range.contains(first)).map(AddrRange::end)
        };
        let mut ends = std::iter::successors(Some(asked.start()), |&addr| end_of_slot_at(addr));
        slots().all(Slot::look) && ends.any(|end| end >= asked.end())
    }

    /// Closes the descriptors that a monitor's thread could not, and forgets those that are lost.
    pub(super) fn tidy(&self) {
        if let Ok(_filling) = self.filling.try_lock() {
            for slot in self.table.slots().iter().filter(|slot| slot.range().is_empty()) {
                slot.close();
                slot.fd.store(CLOSED, SeqCst);
            }
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.table.slots().iter().for_each(Slot::close);
    }
}
