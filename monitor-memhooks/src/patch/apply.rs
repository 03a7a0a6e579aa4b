//! Putting a jump at every site, or at none.
//!
//! Live code is never written to. A patched copy of each page takes the original's place through
//! `mremap`, which the kernel makes atomic for every thread. So no processor can fetch half of a
//! jump, even one that straddles a cache line or a page, and no page is made writable and
//! executable. A jump changes only one instruction, so a thread may be anywhere at that moment.

use super::failure::{Failure, is_shortage};
use super::text::{Original, Text};
use crate::arch::link::Link;
use crate::arch::{self, Origin};
use crate::hook::{self, patches};
use crate::refusal::{because, named};
use crate::sys::file::File;
use crate::sys::hardening::hardening_of;
use crate::sys::kernel;
use crate::sys::scratch::{Code, Scratch};
use monitor_core::{AddrRange, page_size};
use mrcache_process::heap::NoMemory;
use mrcache_process::{Mapping, heap};
use std::io;

/// Room for a link and its trampoline.
const SLOT: usize = size_of::<Link>() + arch::LONGEST_TRAMPOLINE;
const _: () = assert!(SLOT.is_multiple_of(align_of::<Link>()));

/// A call that is not hooked yet, and the other copy of this library that has it, if any.
struct Pending<'a> {
    choices: &'a [Original],
    next: Option<&'static Link>,
}

/// Pages to replace.
struct Swap<'a> {
    text: &'a Text,
    pages: AddrRange,
    patched: Code,
    unpatched: Code,
}

/// Hooks whichever sites are not hooked yet, and says whether there were any. Another patcher may
/// have diverted the `entries`, or have left some of the `mappings` writable.
///
/// # Safety
///
/// The texts stay mapped, and no other thread swaps their pages meanwhile.
pub(crate) unsafe fn apply(
    texts: &[Text],
    entries: &[usize],
    mappings: &[Mapping<'_>],
) -> Result<bool, Failure> {
    let (mut trampolines, mut swaps) = (Vec::new(), Vec::new());
    for text in texts {
        let pending = pending_sites(text, entries)?;
        if !pending.is_empty() {
            let (mut built, first) = (Vec::new(), swaps.len());
            let sample = build_trampolines(text, &pending, &mut built)
                .and_then(|jumps| prepare(text, &jumps, mappings, &mut swaps))
                .map_err(|error| denied(text, &error))?;
            let pages = swaps[first].pages.hull(swaps[swaps.len() - 1].pages);
            heap::extend(&mut trampolines, built.into_iter().map(|code| (pages, sample, code)))?;
        }
    }
    let mut done = Vec::new();
    done.try_reserve_exact(swaps.len()).map_err(NoMemory::from)?;
    // Once a jump has been live, a thread may be in its trampoline until the code is unloaded.
    trampolines
        .into_iter()
        .try_for_each(|(pages, sample, code)| patches::add(pages, sample, code))?;
    for Swap { text, pages, patched, unpatched } in swaps {
        // SAFETY: the pages differ only in whole instructions, and a jump does what it replaces.
        if let Err(error) = unsafe { patched.replace(pages.start()) } {
            for (addr, unpatched) in done {
                // SAFETY: likewise. Should this fail too, the hooks that stay are harmless.
                _ = unsafe { Code::replace(unpatched, addr) };
            }
            return Err(denied(text, &error));
        }
        done.push((pages.start(), unpatched));
    }
    Ok(!done.is_empty())
}

fn denied(text: &Text, error: &io::Error) -> Failure {
    let hint = match error.kind() {
        io::ErrorKind::PermissionDenied => "; a security policy forbids changing code",
        io::ErrorKind::AddrNotAvailable => "; no address within a jump's reach is free",
        _ => "",
    };
    let is_libc = text.sites().iter().any(|(site, _)| site.call.is_some());
    let what = if is_libc { "libc" } else { "the system calls" };
    let (path, shown) = (named(text.path()), heap::shown(error));
    let why = because(format_args!("cannot patch {what} in {path}: {shown}{hint}"));
    Failure::of(error, why)
}

fn pending_sites<'a>(text: &'a Text, entries: &[usize]) -> Result<Vec<Pending<'a>>, Failure> {
    let mut pending = Vec::new();
    for choices in text.sites().chunk_by(|a, b| a.0.end == b.0.end) {
        // The last choice starts first, and so holds the others.
        let Some((site, original)) = choices.last() else { continue };
        let addr = text.range().start() + site.at;
        let original = &original[..site.end - site.at];
        let mut loaded = [0; arch::LONGEST_TRAMPOLINE];
        let loaded = &mut loaded[..original.len()];
        read_loaded(addr, loaded);
        let linked = choices.iter().find_map(|choice| {
            let skip = choice.0.at - site.at;
            Some((choice, link_behind(&loaded[skip..], addr + skip)?))
        });
        let is_at_entry = |entry: &usize| addr.wrapping_sub(*entry) < arch::DIVERSION_LEN;
        let site = match linked {
            None if loaded == original => Pending { choices, next: None },
            Some((_, link)) if link.reaches_us() => continue,
            Some((taken, link)) => {
                Pending { choices: std::slice::from_ref(taken), next: Some(link) }
            }
            // A wrapper that is diverted at its entry is for the self-test to judge. A breakpoint
            // diverts nothing, and the self-test would overlook one on `brk`.
            None if entries.iter().any(is_at_entry) && !has_breakpoint(loaded, original) => {
                continue;
            }
            None => {
                return Err(Failure::Lasting(because(format_args!(
                    "a debugger or another patcher has changed {} at offset {:#x}",
                    named(text.path()),
                    text.offset() + site.at as u64,
                ))));
            }
        };
        heap::push(&mut pending, site)?;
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
    // SAFETY: it is mapped, and stays so while the site jumps to it.
    unsafe { Link::at(link) }
}

/// The bytes that a jump changes, and what it makes of them.
type Jump = (AddrRange, [u8; arch::LONGEST_TRAMPOLINE]);

/// Builds a trampoline for each call, and returns the jumps that lead to them.
fn build_trampolines(
    text: &Text,
    pending: &[Pending<'_>],
    trampolines: &mut Vec<Code>,
) -> io::Result<Vec<Jump>> {
    let base = text.range().start();
    let len = (pending.len() * SLOT).next_multiple_of(page_size());
    let mut slots = Scratch::near(text.range(), len)?;
    let mut jumps = Vec::new();
    for (index, &Pending { choices, next }) in pending.iter().enumerate() {
        let build = |&(site, mut bytes): &Original, memory: &mut Scratch, offset: usize| {
            let (addr, original) = (base + site.at, &mut bytes[..site.end - site.at]);
            let link = memory.range().start() + offset;
            let entry = link + size_of::<Link>();
            let contents = arch::link_for(site.origin, original, addr, hook::intercept, next)?;
            // SAFETY: an aligned place in our own writable mapping.
            unsafe { (link as *mut Link).write(contents) };
            memory
                .write(offset + size_of::<Link>(), arch::trampoline(original, addr, entry).bytes());
            let len = arch::put_jump(original, addr, entry);
            Ok::<_, NoMemory>((AddrRange::saturating(addr, len), bytes))
        };
        let mut jump = None;
        for choice @ (site, original) in choices {
            if let Some(window) =
                arch::forced_targets(&original[..site.end - site.at], base + site.at)
            {
                let Some(mut page) = Scratch::within(window, base + site.at)? else {
                    continue;
                };
                jump = Some(build(choice, &mut page, 0)?);
                heap::push(trampolines, page.into_code(0)?)?;
            } else {
                jump = Some(build(choice, &mut slots, index * SLOT)?);
            }
            break;
        }
        heap::push(&mut jumps, jump.ok_or(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))?)?;
    }
    heap::push(trampolines, slots.into_code(0)?)?;
    Ok(jumps)
}

/// Makes the copies of the pages that have the `jumps` in them. Returns the address of a word that
/// they change, and its new value.
///
/// In libc and the loader whole mappings are copied, so that the list of mappings stays as it was.
/// gperftools' leak checker aborts if the loader's has been split.
fn prepare<'a>(
    text: &'a Text,
    jumps: &[Jump],
    mappings: &[Mapping<'_>],
    swaps: &mut Vec<Swap<'a>>,
) -> io::Result<[usize; 2]> {
    let file = match File::open(text.path()) {
        Err(error) if is_shortage(&error) => return Err(error),
        other => other.ok(),
    };
    let hardening = hardening_of(text.range().start())?;
    let is_libc = text.sites().iter().all(|(site, _)| site.origin == Origin::Libc);
    let pages_of = |(changed, _): &Jump| {
        let holders = mappings.iter().filter(|it| is_libc && it.range.overlaps(*changed));
        holders
            .filter_map(|it| it.range.intersection(text.range()))
            .fold(changed.to_pages(), AddrRange::hull)
    };
    let mut sample = [0; 2];
    for run in jumps.chunk_by(|a, b| pages_of(a).overlaps(pages_of(b))) {
        let pages = pages_of(&run[0]).hull(pages_of(&run[run.len() - 1]));
        let copy = || copy_of(text, file.as_ref(), pages);
        let (mut patched, unpatched) = (copy()?, copy()?);
        for (changed, bytes) in run {
            patched.write(changed.start() - pages.start(), &bytes[..changed.len()]);
        }
        let word = run[0].0.start() / size_of::<u32>() * size_of::<u32>();
        let value = patched.bytes()[word - pages.start()..].first_chunk().copied();
        sample = [word, u32::from_ne_bytes(value.unwrap_or_default()) as usize];
        // Whoever left the pages writable may count on that.
        let is_open = |mapping: &Mapping<'_>| mapping.writable && mapping.range.overlaps(pages);
        let extra = hardening | if mappings.iter().any(is_open) { libc::PROT_WRITE } else { 0 };
        let (patched, unpatched) = (patched.into_code(extra)?, unpatched.into_code(extra)?);
        heap::push(swaps, Swap { text, pages, patched, unpatched })?;
    }
    Ok(sample)
}

/// Where it can, the copy is a mapping of the same file, so that profilers and other copies of
/// this library still know the code.
fn copy_of(text: &Text, file: Option<&File>, pages: AddrRange) -> io::Result<Scratch> {
    let offset = text.offset() + (pages.start() - text.range().start()) as u64;
    let named = file.and_then(|file| Scratch::of_file(file, offset, pages.len()).ok());
    let mut copy = named.map_or_else(|| Scratch::anonymous(pages.len()), Ok)?;
    let mut loaded = [0; 4096];
    for (index, page) in copy.bytes().chunks_mut(loaded.len()).enumerate() {
        read_loaded(pages.start() + index * loaded.len(), &mut loaded);
        // A page that is not written to stays shared with the file.
        if *page != loaded {
            page.copy_from_slice(&loaded);
        }
    }
    Ok(copy)
}

/// Copies from a text that was passed to `apply`. No reference is made to the code, as another
/// patcher may be writing to it.
fn read_loaded(addr: usize, into: &mut [u8]) {
    // SAFETY: the caller of `apply` has promised that the code is mapped and stays so.
    unsafe { into.as_mut_ptr().copy_from_nonoverlapping(addr as *const u8, into.len()) };
}
