//! Whether a request's memory is to be backed at all.
//!
//! Backing costs no memory only if the pin follows and makes the same pages resident. A registrar
//! for on-demand paging or for TCP pins nothing. So one that has not declared that it pins must
//! first be seen to: some untouched pages of its first large request in private memory are looked
//! at again afterwards.

use crate::backing::{Backing, Span};
use crate::machine::{Machine, Mode};
use crate::sys;
use monitor_range::{AddrRange, page_size};
use mrcache_process::parallel::parallelism;
use mrcache_process::{
    Mapping, for_each_mapping_of, keeping_errno, lock_limit, wait_at_most, with_stack_room,
};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Below this, reading the settings would be a noticeable loss wherever nothing is gained.
const SMALLEST: usize = 8 << 20;
/// A range is taken to have been written if it is resident in this many places, evenly spread.
const PLACES: usize = 16;
const PAGES_AT_A_PLACE: usize = 16;
/// More threads than this only wait for the memory bus.
const MOST_THREADS: usize = 8;
/// A range may run over more mappings, but only so many are backed.
const MOST_SPANS: usize = 8;

/// Which memory is backed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// None.
    Off,
    /// Private memory, and shared memory. That gets huge pages only if the machine gives them on request.
    Allowed,
    /// Shared memory whatever is known of the registrar. It gets huge pages unless the
    /// machine has turned them off altogether.
    Shared,
}

/// Backs the requests of one cache.
#[derive(Debug)]
pub struct HugePages {
    scope: Scope,
    may_start_threads: bool,
    registrar_pins: AtomicBool,
    /// The range of one of the misses that are being backed now.
    under_way: Mutex<Option<AddrRange>>,
}

/// Untouched pages, which show afterwards whether the registrar has pinned them.
#[must_use]
pub struct Witness(AddrRange);

impl HugePages {
    /// `registrar_pins` is whether the registrar has declared that it makes each page resident.
    pub fn new(scope: Scope, registrar_pins: bool, may_start_threads: bool) -> Self {
        let registrar_pins = registrar_pins.into();
        Self { scope, may_start_threads, registrar_pins, under_way: Mutex::new(None) }
    }

    /// Backs what it can of host memory that is about to be registered. No userfaultfd may watch it
    /// yet. A result goes to [`registered`](Self::registered) if the registration succeeds.
    #[inline]
    pub fn prepare(&self, range: AddrRange) -> Option<Witness> {
        if range.len() < SMALLEST || self.scope == Scope::Off {
            return None;
        }
        self.prepare_large(range.to_pages())
    }

    /// Learns from a registration whether the registrar pins.
    #[cold]
    pub fn registered(&self, witness: Witness) {
        // A monitor may itself fill the pages of a file or of shared memory.
        let is_private = || {
            let mut is_private = false;
            let look = |it: &Mapping<'_>| is_private = !it.shared && it.inode == 0;
            for_each_mapping_of(witness.0, witness.0, look).is_ok() && is_private
        };
        if keeping_errno(|| sys::residency_is(witness.0, true) && is_private()) {
            self.registrar_pins.store(true, Relaxed);
        }
    }

    #[cold]
    #[inline(never)]
    fn prepare_large(&self, pages: AddrRange) -> Option<Witness> {
        keeping_errno(|| {
            let untouched = untouched_place(pages)?;
            let pins = self.registrar_pins.load(Relaxed);
            if pins || self.scope == Scope::Shared {
                with_stack_room(|| self.back(pages));
            }
            (!pins).then_some(Witness(untouched))
        })
    }

    #[inline(never)] // Its buffers stay off a small stack.
    fn back(&self, pages: AddrRange) -> Option<()> {
        let machine = if sys::process_refuses() { Machine::WITHOUT } else { Machine::read() };
        let threads = if self.may_start_threads { parallelism().min(MOST_THREADS) } else { 1 };
        let has_work =
            threads > 1 || machine.private == Mode::Advised || self.backs_shared(machine);
        // A pin beyond the lock limit fails before it has touched a page.
        if !has_work || lock_limit().is_some_and(|limit| limit < pages.len()) {
            return None;
        }
        let spans = self.spans(pages, machine)?;
        let may_collapse = self.take_turn(pages)?;
        for span in spans.into_iter().flatten() {
            Backing { machine, threads, may_collapse }.back(span);
        }
        if may_collapse {
            *self.under_way.lock().ok()? = None;
        }
        Some(())
    }

    /// Returns whether this is the only miss under way. If another is backing the same pages, it
    /// waits for that one, whose work a pin would spoil.
    fn take_turn(&self, pages: AddrRange) -> Option<bool> {
        let (patience, mut is_alone) = (Duration::from_secs(1 + (pages.len() >> 32) as u64), false);
        let may_go = || {
            let Ok(mut under_way) = self.under_way.lock() else { return true };
            is_alone = under_way.is_none();
            !under_way.get_or_insert(pages).overlaps(pages) || is_alone
        };
        wait_at_most(patience, may_go).then_some(is_alone)
    }

    fn backs_shared(&self, machine: Machine) -> bool {
        self.scope == Scope::Shared || machine.shared == Mode::Advised
    }

    /// The parts to back. There are none if the pin may fail, at a hole or a protected page.
    fn spans(&self, pages: AddrRange, machine: Machine) -> Option<[Option<Span>; MOST_SPANS]> {
        let (mut spans, mut next) = ([None; MOST_SPANS], pages.start());
        let visit = |mapping: &Mapping<'_>| {
            let Some(part) = mapping.range.intersection(pages) else { return };
            if part.start() != next || !mapping.readable || !mapping.writable {
                return;
            }
            next = part.end();
            let is_vouched_for = mapping.shared && self.scope == Scope::Shared;
            let (is_memory, may_be_huge) = match mapping.shared {
                false => (mapping.inode == 0, true),
                true if mapping.name.starts_with(b"/dev/shm/") => (true, is_vouched_for),
                true => (is_nameless_shared_memory(mapping.name), self.backs_shared(machine)),
            };
            let is_wanted = is_memory && (is_vouched_for || self.registrar_pins.load(Relaxed));
            let offset = mapping.offset + (part.start() - mapping.range.start()) as u64;
            if is_wanted
                && part.len() >= machine.huge
                && let Some(place) = spans.iter_mut().find(|it| it.is_none())
            {
                let wants_huge_pages = may_be_huge
                    && (machine.private == Mode::Advised
                        || mapping.shared && machine.private == Mode::Always);
                let offset = mapping.shared.then_some(offset);
                *place = Some(Span { pages: part, offset, wants_huge_pages });
            }
        };
        for_each_mapping_of(pages, pages, visit).ok()?;
        (next == pages.end()).then_some(spans)
    }
}

/// The kinds that `shmem_enabled` governs. A file in `/dev/shm` follows an option of its mount.
fn is_nameless_shared_memory(name: &[u8]) -> bool {
    ["/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:"]
        .iter()
        .any(|it| name.starts_with(it.as_bytes()))
}

/// A few pages in a row that are not resident. This is all that written memory pays.
fn untouched_place(pages: AddrRange) -> Option<AddrRange> {
    let places = PLACES.min(pages.len() / SMALLEST);
    let half_a_step = pages.len() / page_size() / places / 2 * page_size();
    (0..places)
        .map(|index| pages.start() + (2 * index + 1) * half_a_step)
        .map(|start| AddrRange::saturating(start, PAGES_AT_A_PLACE * page_size()))
        .find(|place| sys::residency_is(*place, false))
}
