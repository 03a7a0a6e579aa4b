//! Putting a jump at every site, or at none.
//!
//! Live code is never written to. A patched copy of each page takes the original's place through
//! `mremap`, which the kernel makes atomic for every thread. So no processor can fetch half of a
//! jump, even one that straddles a cache line or a page, and no page is made writable and
//! executable. A jump replaces one whole instruction, so a thread may be anywhere at that moment.

use super::text::{Text, is_shortage};
use crate::arch::link::Link;
use crate::arch::{self, Site};
use crate::hook;
use crate::refusal::{because, named};
use crate::sys::file::File;
use crate::sys::hardening::hardening_of;
use crate::sys::kernel;
use crate::sys::scratch::{Code, Scratch};
use crate::sys::wrappers::Wrappers;
use monitor_core::internal::{Mapping, heap};
use monitor_core::{AddrRange, Refusal, page_size};
use std::fmt::Display;
use std::io;

/// Room for a link and its trampoline.
const SLOT: usize = size_of::<Link>() + arch::LONGEST_TRAMPOLINE;
const _: () = assert!(SLOT.is_multiple_of(align_of::<Link>()));

/// A site that is not hooked yet, and the other copy of this library that has it, if any.
struct Pending<'a> {
    site: Site,
    original: &'a [u8],
    next: Option<&'static Link>,
}

/// Pages to replace.
struct Swap {
    addr: usize,
    patched: Code,
    unpatched: Code,
}

/// Hooks whichever sites are not hooked yet.
///
/// # Safety
///
/// The caller has the loader's lock, and the texts are among the `mappings` read under it.
pub(crate) unsafe fn apply(
    texts: &[Text],
    wrappers: &Wrappers,
    mappings: &[Mapping<'_>],
) -> Result<(), Refusal> {
    let (mut trampolines, mut swaps) = (Vec::new(), Vec::new());
    for text in texts {
        let pending = pending_sites(text, wrappers)?;
        if !pending.is_empty() {
            let code = prepare(text, &pending, mappings, &mut swaps)
                .map_err(|error| denied(named(text.path()), &error))?;
            heap::push(&mut trampolines, code)?;
        }
    }
    let mut done = Vec::new();
    done.try_reserve_exact(swaps.len()).map_err(heap::NoMemory::from)?;
    for Swap { addr, patched, unpatched } in swaps {
        // SAFETY: the pages differ only in whole instructions, and a jump does what it replaces.
        if let Err(error) = unsafe { patched.replace(addr) } {
            for (addr, unpatched) in done {
                // SAFETY: likewise. Should this fail too, the hooks that stay are harmless.
                _ = unsafe { Code::replace(unpatched, addr) };
            }
            return Err(denied("libc", &error));
        }
        // Once a jump has been live, a thread may be in its trampoline at any later time.
        trampolines.drain(..).for_each(std::mem::forget);
        done.push((addr, unpatched));
    }
    Ok(())
}

fn denied(what: impl Display, error: &io::Error) -> Refusal {
    let hint = match error.kind() {
        io::ErrorKind::PermissionDenied => "; a security policy forbids changing code",
        io::ErrorKind::AddrNotAvailable => "; no address within a jump's reach is free",
        _ => "",
    };
    because(format_args!("cannot patch {what}: {}{hint}", heap::shown(error)))
}

fn pending_sites<'a>(text: &'a Text, wrappers: &Wrappers) -> Result<Vec<Pending<'a>>, Refusal> {
    let mut pending = Vec::new();
    for &(site, ref original) in text.sites() {
        let addr = text.range().start() + site.at;
        let original = &original[..site.end - site.at];
        let mut loaded = [0; arch::LONGEST_TRAMPOLINE];
        let loaded = &mut loaded[..original.len()];
        read_loaded(addr, loaded);
        let is_at_entry = |entry| addr.wrapping_sub(entry) < arch::DIVERSION_LEN;
        let next = match link_behind(loaded, addr) {
            None if loaded == original => None,
            Some(link) if link.reaches_us() => continue,
            Some(link) => Some(link),
            // A wrapper that is diverted at its entry is for the self-test to judge. A breakpoint
            // diverts nothing, and the self-test would overlook one on `brk`.
            None if wrappers.entries().any(is_at_entry) && !has_breakpoint(loaded, original) => {
                continue;
            }
            None => {
                return Err(because(format_args!(
                    "a debugger or another patcher has changed {} at offset {:#x}",
                    named(text.path()),
                    text.offset() + site.at as u64,
                )));
            }
        };
        heap::push(&mut pending, Pending { site, original, next })?;
    }
    Ok(pending)
}

/// Whether the two differ in nothing but breakpoints.
fn has_breakpoint(loaded: &[u8], original: &[u8]) -> bool {
    let mut pairs = loaded.chunks(arch::BREAKPOINT_LEN).zip(original.chunks(arch::BREAKPOINT_LEN));
    pairs.all(|(now, was)| now == was || arch::is_breakpoint(now))
}

/// The link of the trampoline that the instruction at `addr` jumps to.
fn link_behind(instruction: &[u8], addr: usize) -> Option<&'static Link> {
    let trampoline = arch::jump_target(instruction, addr)?;
    let link = trampoline.checked_sub(size_of::<Link>())?;
    (kernel::is_readable(link) && kernel::is_readable(trampoline)).then_some(())?;
    // SAFETY: it is mapped, and stays so while libc jumps to it.
    unsafe { Link::at(link) }
}

/// Builds the trampolines, which it returns, and the pages that jump to them.
fn prepare(
    text: &Text,
    pending: &[Pending<'_>],
    mappings: &[Mapping<'_>],
    swaps: &mut Vec<Swap>,
) -> io::Result<Code> {
    let base = text.range().start();
    let len = (pending.len() * SLOT).next_multiple_of(page_size());
    let mut slots = Scratch::near(text.range(), len, mappings)?;
    let mut jumps = Vec::new();
    for (index, &Pending { site, original, next }) in pending.iter().enumerate() {
        let link = slots.range().start() + index * SLOT;
        let entry = link + size_of::<Link>();
        // SAFETY: an aligned place in our own writable mapping.
        unsafe { (link as *mut Link).write(hook::link(base + site.end, next)) };
        let trampoline = arch::trampoline(original, base + site.at, entry);
        slots.write(index * SLOT + size_of::<Link>(), trampoline.bytes());
        heap::push(&mut jumps, (base + site.at, arch::jump(base + site.at, entry)))?;
    }

    let file = match File::open(text.path()) {
        Err(error) if is_shortage(&error) => return Err(error),
        other => other.ok(),
    };
    let hardening = hardening_of(base)?;
    let pages_of = |addr: usize| AddrRange::saturating(addr, arch::JUMP_LEN).to_pages();
    for run in jumps.chunk_by(|a, b| pages_of(a.0).overlaps(pages_of(b.0))) {
        let pages = run.iter().fold(pages_of(run[0].0), |all, jump| all.hull(pages_of(jump.0)));
        let copy = || copy_of(text, file.as_ref(), pages);
        let (mut patched, unpatched) = (copy()?, copy()?);
        run.iter().for_each(|(addr, jump)| patched.write(addr - pages.start(), jump));
        // Whoever left the pages writable may count on that.
        let is_open = |mapping: &Mapping<'_>| mapping.writable && mapping.range.overlaps(pages);
        let extra = hardening | if mappings.iter().any(is_open) { libc::PROT_WRITE } else { 0 };
        let (patched, unpatched) = (patched.into_code(extra)?, unpatched.into_code(extra)?);
        heap::push(swaps, Swap { addr: pages.start(), patched, unpatched })?;
    }
    slots.into_code(0)
}

/// Where it can, the copy is a mapping of the same file, so that profilers and other copies of
/// this library still know the code.
fn copy_of(text: &Text, file: Option<&File>, pages: AddrRange) -> io::Result<Scratch> {
    let offset = text.offset() + (pages.start() - text.range().start()) as u64;
    let named = file.and_then(|file| Scratch::of_file(file, offset, pages.len()).ok());
    let mut copy = named.map_or_else(|| Scratch::anonymous(pages.len()), Ok)?;
    read_loaded(pages.start(), copy.bytes());
    Ok(copy)
}

/// Copies from a text that was passed to `apply`. No reference is made to the code, as another
/// patcher may be writing to it.
fn read_loaded(addr: usize, into: &mut [u8]) {
    // SAFETY: the caller of `apply` has promised that the code is mapped and stays so.
    unsafe { into.as_mut_ptr().copy_from_nonoverlapping(addr as *const u8, into.len()) };
}
