//! The record of patched code. The hooks use it on the event path, where they only record: they
//! keep its pages from being discarded, and unmap its trampolines once it has been unloaded.

use crate::sys::kernel;
use crate::sys::scratch::Code;
use monitor_core::AddrRange;
use mrcache_process::Published;
use mrcache_process::heap::{self, NoMemory};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// One mapping of trampolines, and the pages that jump to it. A record is reused, but never freed.
#[derive(Default)]
struct Record {
    /// The first page. It is 0 while the record is free, and `usize::MAX` while it is changing.
    start: AtomicUsize,
    len: AtomicUsize,
    /// The address and the value of four aligned bytes in which a jump starts.
    sample: [AtomicUsize; 2],
    /// Their address and length.
    trampolines: [AtomicUsize; 2],
    next: Published<Record>,
}

static FIRST: Published<Record> = Published::empty();

/// The bounds of the code of libc and of the loader. Unused ones are zero.
static RESIDENT: [[AtomicUsize; 2]; 8] = [const { [const { AtomicUsize::new(0) }; 2] }; 8];

/// Notes that `code` stays loaded, and that other patchers may change it.
pub(crate) fn add_resident(code: AddrRange) {
    let is_ours = |start: &AtomicUsize| {
        let taken = start.compare_exchange(0, code.start(), Relaxed, Relaxed).err();
        taken.is_none_or(|start| start == code.start())
    };
    if let Some([_, end]) = RESIDENT.iter().find(|[start, _]| is_ours(start)) {
        end.store(code.end(), Relaxed);
    }
}

/// Whether `range` has some of the code that stays loaded.
pub(super) fn is_resident(range: AddrRange) -> bool {
    RESIDENT
        .iter()
        .any(|[start, end]| range.start() < end.load(Relaxed) && start.load(Relaxed) < range.end())
}

#[inline(always)]
fn records() -> impl Iterator<Item = &'static Record> {
    std::iter::successors(FIRST.get(), |record| record.next.get())
}

/// Takes charge of `trampolines`, to which `pages` are about to jump. It is not for the event path.
pub(crate) fn add(pages: AddrRange, sample: [usize; 2], trampolines: Code) -> Result<(), NoMemory> {
    let mut place = &FIRST;
    let record = loop {
        let record = match place.get() {
            Some(record) => record,
            None => place.get_or_set(heap::boxed(Record::default())?),
        };
        if record.start.compare_exchange(0, usize::MAX, SeqCst, SeqCst).is_ok() {
            break record;
        }
        place = &record.next;
    };
    let trampolines = trampolines.leak();
    let fields =
        record.sample.iter().chain(&record.trampolines).chain([&record.len, &record.start]);
    let values = [trampolines.start(), trampolines.len(), pages.len(), pages.start()];
    fields.zip(sample.into_iter().chain(values)).for_each(|(to, value)| to.store(value, SeqCst));
    Ok(())
}

/// The lowest patched pages or trampolines that `range` overlaps.
#[inline(always)]
pub(super) fn first_in(range: AddrRange) -> Option<AddrRange> {
    let overlap = |record: &Record| {
        let start =
            Some(record.start.load(SeqCst)).filter(|start| (1..usize::MAX).contains(start))?;
        let pages = AddrRange::saturating(start, record.len.load(SeqCst));
        let [addr, len] = record.trampolines.each_ref().map(|it| it.load(SeqCst));
        let own =
            [pages, AddrRange::saturating(addr, len)].into_iter().filter(|it| it.overlaps(range));
        // The record may have been given to other code since `start` was read.
        own.min_by_key(|it| it.start())
            .filter(|_| record.is_intact() && record.start.load(SeqCst) == start)
    };
    records().filter_map(overlap).min_by_key(|pages| pages.start())
}

/// Unmaps the trampolines of the object that the loader has just unmapped from `range`.
#[inline(never)]
pub(super) fn on_unloaded(range: AddrRange) {
    for record in records() {
        let start = record.start.load(SeqCst);
        if (range.start().max(1)..range.end()).contains(&start)
            && record.start.compare_exchange(start, usize::MAX, SeqCst, SeqCst).is_ok()
        {
            let trampolines = record.trampolines.each_ref().map(|it| it.load(SeqCst));
            // SAFETY: a thread that were in one would have no code to go back to.
            _ = unsafe { kernel::call(libc::SYS_munmap, trampolines) };
            record.start.store(0, SeqCst);
        }
    }
}

impl Record {
    /// Whether the patch is still there. If not, anything may have taken the code's place. libc
    /// stays where it is, and other patchers may write over its jumps.
    #[cold]
    fn is_intact(&self) -> bool {
        let [addr, value] = self.sample.each_ref().map(|it| it.load(SeqCst));
        is_resident(AddrRange::saturating(addr, 1)) || kernel::holds(addr, value as u32)
    }
}
