//! Putting huge pages into the untouched parts of one mapping, and leaving no mark on it.
//!
//! `MADV_HUGEPAGE` would mark and split the program's mapping for good. So the pages come in one of
//! three other ways. Each fills only *blocks*, the aligned places of a huge page, that lie wholly in
//! the range and have no page yet. The pin would have made those resident anyway.
//!
//! The work goes in rounds that grow, and none takes more huge pages than are free, so the kernel
//! has nothing to compact. A way is dropped once it has failed. Whatever is left gets the page faults
//! that the pin would have taken, but on several threads.

use crate::machine::Machine;
use crate::sys::{self, Advice, Mover, Numa, OwnMapping};
use monitor_range::{AddrRange, page_size};
use mrcache_process::parallel::{current_node, in_parallel};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

const FIRST_ROUND: usize = 16 << 20;
const LARGEST_ROUND: usize = 256 << 20;
/// A thread is worth starting for this much.
const SHARE: usize = 4 << 20;
/// Moving a huge page takes a few microseconds. It takes longer than this only if the kernel moves
/// small pages: because it had no huge one, or because discarded pages have left their page table.
const SLOW_MOVE: Duration = Duration::from_micros(100);

/// The part of a request that lies in one mapping.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) pages: AddrRange,
    /// Where the first page lies in shared memory. Private memory has none.
    pub(crate) offset: Option<u64>,
    /// Whether huge pages are allowed here, and a page fault would not bring them by itself.
    pub(crate) wants_huge_pages: bool,
}

impl Span {
    /// Shared memory gets a page by a read, which leaves its file's time of change alone.
    fn touch(self) -> Advice {
        if self.offset.is_some() { Advice::PopulateRead } else { Advice::PopulateWrite }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Backing {
    pub(crate) machine: Machine,
    pub(crate) threads: usize,
    /// Collapsing private memory locks the whole address space, so only one miss at a time may.
    pub(crate) may_collapse: bool,
}

enum Way {
    /// Faults huge pages into a mapping of our own, on several threads, and moves them over.
    Move(Mover),
    /// Touches a page in each block, and has the kernel replace it with a huge one.
    Collapse,
    /// The same through a second mapping, because the kernel collapses shared memory only where the
    /// address and the offset are both aligned, which a program's mapping seldom is.
    CollapseShared,
}

impl Backing {
    pub(crate) fn back(self, span: Span) {
        let (huge, mut blocks) = (self.machine.huge, Blocks::of(span, self.machine.huge));
        if span.wants_huge_pages {
            self.put_huge_pages(span, &mut blocks);
        }
        while self.threads > 1
            && let Some(run) = blocks.untouched_run(usize::MAX)
            && self.in_parts(run, huge, |part| sys::advise(part, span.touch())).is_ok()
        {}
    }

    fn put_huge_pages(self, span: Span, blocks: &mut Blocks) -> Option<()> {
        let (huge, has_policy) = (self.machine.huge, has_policy(span.pages.start())?);
        let first = blocks.untouched_run(huge)?;
        // One page shows which node the others would go to.
        sys::advise(AddrRange::saturating(first.start(), page_size()), span.touch()).ok()?;
        let node = sys::numa(Numa::NodeOfPage, first.start());
        let node = node.map_or_else(current_node, |node| node as usize);
        let mut free = self.machine.free_bytes(node).checked_sub(huge)?;

        // Only collapsing asks whether this mapping may have huge pages, so it comes first.
        let mut way = if span.offset.is_some() { Way::CollapseShared } else { Way::Collapse };
        self.fill(&way, first).ok()?;
        // A mapping of our own would not follow the policy of the program's.
        if span.offset.is_none() && !has_policy {
            way = Mover::open().map_or(way, Way::Move);
        }
        let mut round = FIRST_ROUND;
        while self.may_collapse || !matches!(way, Way::Collapse) {
            let run = blocks.untouched_run(round.max(huge).min(free))?;
            round = LARGEST_ROUND.min(4 * round);
            if self.fill(&way, run).is_err() {
                blocks.next = run.start();
                let Way::Move(_) = way else { break };
                (way, round) = (Way::Collapse, FIRST_ROUND);
            }
            free -= run.len();
            if round == LARGEST_ROUND && blocks.next + huge <= blocks.end {
                free = self.machine.free_bytes(node); // Other processes take them too.
            }
        }
        Some(())
    }

    fn fill(self, way: &Way, run: AddrRange) -> io::Result<()> {
        let huge = self.machine.huge;
        match way {
            Way::Move(mover) => {
                let zeroes = OwnMapping::new(run.len(), huge)?;
                zeroes.wipe_on_fork(); // The kernel moves no page that a child shares.
                self.in_parts(zeroes.range(), huge, |part| {
                    sys::advise(part, Advice::PopulateWrite)
                })?;
                let (start, allowed) =
                    (sys::thread_time(), SLOW_MOVE * (run.len() / huge + 4) as u32);
                mover.move_zeroes(zeroes, run.start())?;
                let is_slow = sys::thread_time().saturating_sub(start) > allowed;
                if is_slow { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
            }
            Way::Collapse => collapse(run, huge, Advice::PopulateWrite),
            Way::CollapseShared => {
                let second = OwnMapping::of_shared(run, huge)?;
                self.in_parts(second.range(), SHARE.max(huge), |part| {
                    collapse(part, huge, Advice::PopulateRead)?;
                    // A read maps many pages in one fault, which the pin's write does not.
                    let start = run.start() + (part.start() - second.range().start());
                    sys::advise(AddrRange::saturating(start, part.len()), Advice::PopulateRead)
                })
            }
        }
    }

    /// Shares out parts of `len` bytes among the threads, until `work` fails on one.
    fn in_parts(
        self,
        whole: AddrRange,
        len: usize,
        work: impl Fn(AddrRange) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let (threads, has_failed) = (self.threads.min(whole.len() / SHARE), AtomicBool::new(false));
        in_parallel(c"mrcache-huge", whole.len().div_ceil(len), threads, &|index| {
            let start = whole.start() + index * len;
            let part = AddrRange::saturating(start, len.min(whole.end() - start));
            if !has_failed.load(Relaxed) && work(part).is_err() {
                has_failed.store(true, Relaxed);
            }
        });
        if has_failed.into_inner() { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }
}

/// The kernel collapses only a block that has a page, and takes the huge one from that page's node.
fn collapse(run: AddrRange, huge: usize, touch: Advice) -> io::Result<()> {
    for block in (run.start()..run.end()).step_by(huge) {
        sys::advise(AddrRange::saturating(block, page_size()), touch)?;
    }
    match sys::advise(run, Advice::Collapse) {
        // Some page was busy, and the kernel has gone on with the other blocks.
        Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => Ok(()),
        outcome => outcome,
    }
}

/// Whether the mapping has a NUMA policy of its own. `None` means that its pages are to be
/// interleaved, which huge ones cannot follow, or that the policy is one that we do not know.
fn has_policy(addr: usize) -> Option<bool> {
    const DEFAULT: i32 = 0;
    /// The default, `MPOL_PREFERRED`, `MPOL_BIND`, `MPOL_LOCAL` and `MPOL_PREFERRED_MANY`.
    const ON_ONE_NODE: [i32; 5] = [DEFAULT, 1, 2, 4, 5];
    let own = sys::numa(Numa::MappingPolicy, addr).filter(|mode| *mode != DEFAULT);
    let mode = own.or_else(|| sys::numa(Numa::ThreadPolicy, addr)).unwrap_or(DEFAULT);
    ON_ONE_NODE.contains(&mode).then_some(own.is_some())
}

/// The blocks of a span that have not been looked at.
struct Blocks {
    next: usize,
    end: usize,
    huge: usize,
}

impl Blocks {
    fn of(span: Span, huge: usize) -> Self {
        let start = span.pages.start();
        let position = span.offset.map_or(start, |offset| offset as usize);
        Self { next: start + position.wrapping_neg() % huge, end: span.pages.end(), huge }
    }

    /// The next blocks in a row that have no page, of at most `most` bytes.
    fn untouched_run(&mut self, most: usize) -> Option<AddrRange> {
        let mut len = 0;
        while len + self.huge <= most && self.next + self.huge <= self.end {
            if sys::residency_is(AddrRange::saturating(self.next, self.huge), false) {
                len += self.huge;
            } else if len > 0 {
                break;
            }
            self.next += self.huge;
        }
        (len > 0).then(|| AddrRange::saturating(self.next - len, len))
    }
}
