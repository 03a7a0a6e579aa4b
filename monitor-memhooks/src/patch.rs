//! Putting a jump at every site, or at none.
//!
//! Live code is never written to. A patched copy of each page takes the original's place through
//! `mremap`, which the kernel makes atomic for every thread. So no processor can fetch half of a
//! jump, even one that straddles a cache line or a page, and no page is made writable and
//! executable. A jump replaces one whole instruction, so a thread may be anywhere at that moment.

use crate::arch::{self, Site};
use crate::intercept::Link;
use crate::kernel;
use crate::scratch::{Code, Scratch};
use crate::text::{self, Mapping, Text};
use crate::wrappers::Wrappers;
use monitor_core::{AddrRange, Refusal, page_size};
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;

/// Room for a link and its trampoline.
pub(crate) const SLOT: usize = 256;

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
pub(crate) fn apply(texts: &[Text], wrappers: &Wrappers) -> Result<(), Refusal> {
    if texts.iter().all(|text| text.sites.is_empty()) {
        return Ok(());
    }
    with_loader_lock(|| {
        let mappings = text::mappings()?;
        let segments = text::segments(&mappings);
        let (mut trampolines, mut swaps) = (Vec::new(), Vec::new());
        for text in texts {
            let is_ours = |segment: &Mapping| {
                segment.range.contains(text.range) && segment.path == text.path
            };
            if !text.is_resident && !segments.iter().any(is_ours) {
                continue; // It has been unloaded since it was listed.
            }
            let pending = pending_sites(text, wrappers)?;
            if !pending.is_empty() {
                let code = prepare(text, &pending, &mappings, &mut swaps);
                trampolines.push(code.map_err(|error| denied(&text.path.display(), &error))?);
            }
        }
        // Once a jump has been live, a thread may be in its trampoline at any later time.
        std::mem::forget(trampolines);
        commit(swaps).map_err(|error| denied(&"libc", &error))
    })
}

fn denied(what: &dyn std::fmt::Display, error: &io::Error) -> Refusal {
    let hint = match error.kind() {
        io::ErrorKind::PermissionDenied => "; a security policy forbids changing code",
        _ => "",
    };
    Refusal::new(format!("cannot patch {what}: {error}{hint}"))
}

fn pending_sites<'a>(
    text: &'a Text,
    wrappers: &Wrappers,
) -> Result<Vec<Pending<'a>>, Refusal> {
    let mut pending = Vec::new();
    for &(site, ref original) in &text.sites {
        let addr = text.range.start() + site.at;
        let loaded = loaded(AddrRange::saturating(addr, original.len()));
        if loaded == *original {
            pending.push(Pending { site, original, next: None });
        } else if let Some(link) = link_behind(&loaded, addr) {
            pending.extend((!link.reaches_us()).then_some(Pending {
                site,
                original,
                next: Some(link),
            }));
        } else if !wrappers.entries().any(|entry| addr.wrapping_sub(entry) < arch::DIVERSION_LEN) {
            // A wrapper that is diverted at its entry is for the self-test to judge. Nothing
            // could tell where this call goes.
            return Err(Refusal::new(format!(
                "a debugger or another patcher has changed {} at offset {:#x}",
                text.path.display(),
                text.offset + site.at as u64,
            )));
        }
    }
    Ok(pending)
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
    mappings: &[Mapping],
    swaps: &mut Vec<Swap>,
) -> io::Result<Code> {
    let base = text.range.start();
    let len = (pending.len() * SLOT).next_multiple_of(page_size());
    let mut slots = Scratch::near(text.range, len, mappings)?;
    let mut jumps = Vec::new();
    for (index, &Pending { site, original, next }) in pending.iter().enumerate() {
        let link = slots.range().start() + index * SLOT;
        let entry = link + size_of::<Link>();
        // SAFETY: an aligned place in our own writable mapping.
        unsafe { (link as *mut Link).write(Link::new(base + site.end, next)) };
        let trampoline = arch::trampoline(original, base + site.at, entry);
        slots.write(index * SLOT + size_of::<Link>(), &trampoline);
        jumps.push((base + site.at, arch::jump(base + site.at, entry)));
    }

    let pages_of = |addr: usize| AddrRange::saturating(addr, arch::JUMP_LEN).to_pages();
    for run in jumps.chunk_by(|a, b| pages_of(a.0).overlaps(pages_of(b.0))) {
        let pages = run.iter().fold(pages_of(run[0].0), |all, jump| all.hull(pages_of(jump.0)));
        let (mut patched, unpatched) = (copy_of(text, pages)?, copy_of(text, pages)?);
        run.iter().for_each(|(addr, jump)| patched.write(addr - pages.start(), jump));
        // Whoever left the pages writable may count on that.
        let is_open = |mapping: &Mapping| mapping.is_writable && mapping.range.overlaps(pages);
        let write = if mappings.iter().any(is_open) { libc::PROT_WRITE } else { 0 };
        let extra = write | arch::hardening_of(pages.start());
        let (patched, unpatched) = (patched.into_code(extra)?, unpatched.into_code(extra)?);
        swaps.push(Swap { addr: pages.start(), patched, unpatched });
    }
    slots.into_code(0)
}

/// Where it can, the copy is a mapping of the same file, so that profilers still know the code.
fn copy_of(text: &Text, pages: AddrRange) -> io::Result<Scratch> {
    let offset = text.offset + (pages.start() - text.range.start()) as u64;
    let last_page = offset + (pages.len() - page_size()) as u64;
    let named = File::open(&text.path)
        .ok()
        .filter(|file| file.metadata().is_ok_and(|status| status.len() > last_page))
        .and_then(|file| Scratch::of_file(&file, offset, pages.len()).ok());
    let mut copy = named.map_or_else(|| Scratch::anonymous(pages.len()), Ok)?;
    copy.write(0, &loaded(pages));
    Ok(copy)
}

fn loaded(code: AddrRange) -> Vec<u8> {
    // SAFETY: the code is mapped, and cannot be unloaded while we have the loader's lock.
    unsafe { std::slice::from_raw_parts(code.start() as *const u8, code.len()) }.to_vec()
}

fn commit(swaps: Vec<Swap>) -> io::Result<()> {
    let mut done: Vec<(usize, Code)> = Vec::with_capacity(swaps.len());
    for Swap { addr, patched, unpatched } in swaps {
        // SAFETY: the pages differ only in whole instructions, and a jump does what it replaces.
        if let Err(error) = unsafe { patched.replace(addr) } {
            // SAFETY: likewise. Should this fail too, the hooks that stay are harmless.
            done.into_iter().for_each(|(addr, unpatched)| _ = unsafe { unpatched.replace(addr) });
            return Err(error);
        }
        done.push((addr, unpatched));
    }
    Ok(())
}

/// glibc holds a lock while `dl_iterate_phdr` calls back. It keeps out `dlclose`, and is the one
/// lock that every copy of this library shares. Constructors do not run under it.
fn with_loader_lock(mut body: impl FnMut() -> Result<(), Refusal>) -> Result<(), Refusal> {
    unsafe extern "C" fn once(_: *mut libc::dl_phdr_info, _: usize, run: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one passed below.
        unsafe { (*run.cast::<&mut dyn FnMut()>())() };
        1
    }
    let mut result = Err(Refusal::new("the dynamic loader lists no object"));
    let mut run: &mut dyn FnMut() = &mut || result = body();
    // SAFETY: the callback is used only during the call.
    unsafe { libc::dl_iterate_phdr(Some(once), (&raw mut run).cast()) };
    result
}
