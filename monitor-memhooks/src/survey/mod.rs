//! Finding out whether the process can change pages without going through libc.
//!
//! A survey reads all the code that is mapped from files, and patches the system calls in it that
//! may change pages. A call that cannot be patched is a blind spot, and so is a ring of io_uring.
//! One step reads a bounded amount, and the next goes on from there.

mod functions;
mod image;
mod progress;
mod statics;
mod verdict;

pub(crate) use statics::drop_doubtful_sites;
pub(crate) use verdict::{blind_spot, note_reliance};

use crate::arch::{self, call::Effect, findings::Findings};
use crate::hook::news::{self, News};
use crate::hook::{known, tripwire};
use crate::patch::text::{Text, is_shortage};
use crate::patch::{self, Failure};
use crate::refusal::{failed, named};
use crate::sys::kernel;
use crate::sys::loader::with_loader_at_rest;
use crate::sys::maps::{segments, with_mappings};
use image::Image;
use monitor_core::{AddrRange, Event, Refusal, Unheard, notify};
use mrcache_process::{Mapping, has_advising_ring, heap};
use progress::Progress;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// How much one step may do, in bytes of code. Other work counts as the bytes that take as long.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    bytes: usize,
    descriptors: usize,
}

impl Budget {
    /// A few milliseconds' worth, which covers most programs.
    pub(crate) const START: Self = Self { bytes: 12 << 20, descriptors: 256 };
    /// Enough for a program with its numerical libraries, so that its first miss is kept.
    pub(crate) const REQUEST: Self = Self { bytes: 128 << 20, descriptors: usize::MAX };
    const FOR_EACH_OBJECT: usize = 256 << 10;
}

const THROUGH_RINGS: &str =
    "uses io_uring, through which pages can be discarded without a system call";

struct Survey {
    progress: Progress,
    /// The path of an object whose code sets up rings, to name it if a ring is found.
    ring_maker: Vec<u8>,
    /// Whether a ring may have been set up by a call that the hooks did not hear.
    may_have_missed_ring: bool,
}

/// It is only taken under the loader's lock, so it is never contended and no fork finds it held.
static SURVEY: Mutex<Survey> = Mutex::new(Survey {
    progress: Progress::new(),
    ring_maker: Vec::new(),
    may_have_missed_ring: true,
});

/// Takes the survey one step further. The code in `hooked` is left out, because the hooks on libc
/// cover it. If some call may have gone unheard by now, every entry is retired.
#[cold]
pub(crate) fn step(hooked: &[Text], budget: Budget) {
    let (known_before, mut patched) = (verdict::reason(), Vec::new());
    let stepped = with_loader_at_rest(|| {
        let mut survey = SURVEY.lock().unwrap_or_else(PoisonError::into_inner);
        let mut outcome = Ok(());
        news::deal_with(|news| {
            let mut step =
                Step { survey: &mut survey, budget, patched: &mut patched, is_clear: false };
            let is_done = step.run(news, hooked).map_err(|why| outcome = Err(why)) == Ok(true);
            if !(is_done && step.is_clear) {
                step.survey.may_have_missed_ring |= !is_done;
                known::forget();
                notify(Event::ANYTHING);
            }
            is_done
        });
        outcome
    });
    // A log's subscriber may take any lock, so nothing is logged under the loader's.
    for path in patched {
        mrcache_log::info!(library = %named(&path), "its own system calls are patched");
    }
    if let Some(reason) = verdict::reason().filter(|_| verdict::reason() != known_before) {
        mrcache_log::info!(reason, "the hooks cannot hear every call");
    }
    if let Err(why) = stepped {
        mrcache_log::warn!(%why, "the program's code cannot be searched for system calls just now");
    }
}

struct Step<'a> {
    survey: &'a mut Survey,
    budget: Budget,
    /// The paths of the objects that this step has patched.
    patched: &'a mut Vec<Vec<u8>>,
    /// Whether all that is new is known to have made no call unheard.
    is_clear: bool,
}

impl Step<'_> {
    /// Returns whether the survey is complete. After an error, a later step tries again.
    fn run(&mut self, news: &News, hooked: &[Text]) -> Result<bool, Refusal> {
        let mut has_taken_in = false;
        let is_read = with_mappings(|mappings| {
            self.is_clear = self.survey.progress.take_in(news, mappings);
            has_taken_in = true;
            self.read_all(mappings, hooked)
        });
        if !has_taken_in {
            self.survey.progress.start_again();
        }
        Ok(is_read? && self.look_for_rings(news)?)
    }

    fn read_all(&mut self, mappings: &[Mapping<'_>], hooked: &[Text]) -> Result<bool, Refusal> {
        for segment in segments(mappings).filter(|it| it.inode != 0 && !it.shared) {
            let unread = self.survey.progress.unread(segment.range);
            if unread.is_empty() || hooked.iter().any(|text| text.range().overlaps(segment.range)) {
                continue;
            }
            if tripwire::needs_hooks(segment.name) {
                continue;
            }
            let left = self.budget.bytes.saturating_sub(Budget::FOR_EACH_OBJECT);
            let part = AddrRange::saturating(unread.start(), unread.len().min(left));
            self.budget.bytes = left - part.len();
            if !part.is_empty() {
                self.read(&segment, part, mappings)?;
                self.survey.progress.advance(segment.range, part.end())?;
            }
            if part != unread {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Deals with the system calls that start in `part` of the `segment`.
    fn read(
        &mut self,
        segment: &Mapping<'_>,
        part: AddrRange,
        mappings: &[Mapping<'_>],
    ) -> Result<(), Refusal> {
        let path = named(segment.name);
        let image = match Image::of(segment, mappings) {
            Ok(image) => image,
            Err(error) => {
                let why = failed(format_args!("cannot read the code of {path}"), &error);
                return if is_shortage(&error) {
                    Err(why)
                } else {
                    self.found(Unheard::Anything, why)
                };
            }
        };
        if is_program(segment) && image.imports(b"io_uring_queue_init") {
            let why = format_args!("{path} {THROUGH_RINGS}");
            verdict::publish(Unheard::DiscardsSoon, why)?;
        }
        let functions = image.functions()?;
        let in_file = |addr: usize| segment.offset as usize + (addr - segment.range.start());
        let overlap = |a: &Range<usize>, b: AddrRange| {
            a.start.max(in_file(b.start()))..a.end.min(in_file(b.end()))
        };
        for section in image.code().map(|section| overlap(&section, segment.range)) {
            let wanted = overlap(&section, part);
            if wanted.is_empty() {
                continue;
            }
            let code = &image.bytes()[section.clone()];
            let within = wanted.start - section.start..wanted.end - section.start;
            let findings = arch::survey(code, within, &|at| functions.around(&section, at))?;
            let start = section.start - segment.offset as usize;
            self.act_on(&findings, segment, start, code, mappings)?;
        }
        Ok(())
    }

    /// The findings are in `code`, which lies `start` bytes into the `segment`.
    fn act_on(
        &mut self,
        findings: &Findings,
        segment: &Mapping<'_>,
        start: usize,
        code: &[u8],
        mappings: &[Mapping<'_>],
    ) -> Result<(), Refusal> {
        let own_path = || heap::collect(segment.name.iter().copied());
        if findings.makes_rings() {
            self.survey.ring_maker = own_path()?;
        }
        if let Some((effect, offset)) = findings.unpatchable() {
            let unheard =
                if effect == Effect::Discards { Unheard::Discards } else { Unheard::Anything };
            let (path, offset) = (named(segment.name), segment.offset as usize + start + offset);
            let why = format_args!(
                "{path} makes a system call of its own, at offset {offset:#x}, that cannot be patched"
            );
            self.found(unheard, why)?;
        }
        if !findings.sites().is_empty() {
            self.is_clear = false;
            let text = Text::foreign(segment, start, code, findings.sites())?;
            // SAFETY: the mappings were listed under the loader's lock, which is still held.
            match unsafe { patch::apply(&[text], &[], mappings) } {
                Ok(()) => heap::push(self.patched, own_path()?)?,
                Err(Failure::Shortage(why)) => return Err(why),
                Err(Failure::Lasting(why)) => self.found(Unheard::Anything, why)?,
            }
        }
        Ok(())
    }

    /// Returns `false` if there are too many descriptors to look through in this step.
    fn look_for_rings(&mut self, news: &News) -> Result<bool, Refusal> {
        if !verdict::is_worse(Unheard::Discards) {
            return Ok(true);
        }
        let mut has_ring = news.has_ring();
        if !has_ring && (self.survey.may_have_missed_ring || !self.is_clear) {
            let found = has_advising_ring(self.budget.descriptors)
                .map_err(|error| failed("cannot look for rings of io_uring", &error))?;
            let Some(found) = found else { return Ok(false) };
            (has_ring, self.survey.may_have_missed_ring) = (found, false);
        }
        if has_ring {
            let maker = &self.survey.ring_maker[..];
            let maker = named(if maker.is_empty() { b"the program" } else { maker });
            verdict::publish(Unheard::Discards, format_args!("{maker} {THROUGH_RINGS}"))?;
            self.is_clear &= !verdict::is_relied_on();
        }
        Ok(true)
    }

    fn found(&mut self, unheard: Unheard, why: impl std::fmt::Display) -> Result<(), Refusal> {
        self.is_clear = false;
        Ok(verdict::publish(unheard, why)?)
    }
}

/// Whether the segment is the executable's own. A library that can set up rings is often loaded
/// by programs that never ask it to, but a program that calls liburing itself means to have one.
fn is_program(segment: &Mapping<'_>) -> bool {
    segment.range.contains(AddrRange::saturating(kernel::entry_point(), 1))
}
