//! Which pages each system call changes. On the event path: it only records.
//!
//! A call that frees an address is reported twice. The notice before the call is needed because
//! another thread may be handed that address before the call returns. The notice after it retires
//! whatever was registered in between. A new mapping is reported too, which catches the reuse of
//! an address whose unmapping nobody saw.
//!
//! A discard frees no address, so it gets only the second notice. Allocators discard often. A signal
//! handler may jump out of the call before that notice, so the caches alone are warned beforehand.

use super::pending::Pending;
use super::{known, loading, patches, tripwire, verdict};
use crate::arch;
use crate::arch::call::Call;
use crate::arch::link::Link;
use crate::sys::kernel::{self, Outcome};
use monitor_core::support::{before_discard, before_munmap, discards, segment_at};
use monitor_core::{AddrRange, Backing, Cause, Event, KnownMappings, notify, page_size};
use mrcache_process::{is_making_harmless_ring, mprotect_moves_pinned_pages, size_in_file};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Makes the call. It must be used exactly once.
type Proceed<'a> = &'a mut dyn FnMut() -> Outcome;

static DEFAULT_HUGE_PAGE: AtomicUsize = AtomicUsize::new(arch::LARGEST_HUGE_PAGE);
static MPROTECT_MOVES_PAGES: AtomicBool = AtomicBool::new(true);

/// Looks up what the event path cannot. Not itself on that path.
pub(crate) fn learn_about_the_kernel() {
    page_size();
    super::forks::hear_if_needed();
    MPROTECT_MOVES_PAGES.store(mprotect_moves_pinned_pages(), Relaxed);
    if let Some(size) = size_in_file(c"/proc/meminfo", "Hugepagesize:") {
        DEFAULT_HUGE_PAGE.store(size, Relaxed);
    }
}

/// Makes the call, with its notices around it, and returns its raw result.
///
/// The calls that allocators make all the time are made from this very frame. The kernel may wipe
/// the processor's return stack, and each frame that is live across it is then a mispredicted return.
#[inline(always)]
pub(super) fn observe(call: Pending<'_>) -> isize {
    const KIND: i32 = libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_HUGETLB;
    let &[addr, len, third, flags, ..] = call.request().args();
    let number = call.request().number() as u32 as libc::c_long;
    let (raw, addr, cause) = if number == libc::SYS_madvise && discards(third as i32) {
        before_discard(pages(addr, len));
        let is_patched = patches::first_in(pages(addr, len)).is_some();
        (
            if is_patched { discard_around_patches(call) } else { call.proceed() },
            addr,
            Cause::Discarded,
        )
    } else if number == libc::SYS_munmap {
        before_unmapping(addr, len);
        let raw = call.proceed();
        if raw == 0 && loading::is_loaders(call.link()) {
            patches::on_unloaded(pages(addr, len));
        }
        (raw, addr, Cause::Unmapped)
    } else if number == libc::SYS_mmap && flags as i32 & KIND == libc::MAP_ANONYMOUS {
        let raw = call.proceed();
        let Ok(addr) = kernel::outcome(raw) else { return raw };
        known::mapped(pages(addr, len), backing(third, flags));
        (raw, addr, Cause::Mapped)
    } else {
        return observe_any(call);
    };
    report(pages(addr, len), cause);
    raw
}

#[inline(always)]
fn before_unmapping(addr: usize, len: usize) {
    let range = pages(addr, len);
    report(range, Cause::Unmapped);
    if addr & (page_size() - 1) == 0 && len != 0 {
        known::unmapping(range);
        before_munmap(range);
    }
}

/// A program may trim its resident set by discarding code, which it expects to come back as it was.
/// A patched page would come back without its patch, so it is left in place.
#[cold]
fn discard_around_patches(call: Pending<'_>) -> isize {
    const MADV_DONTNEED_LOCKED: i32 = 24;
    let &[addr, len, advice, ..] = call.request().args();
    let (mut rest, mut result) = (pages(addr, len), 0);
    let is_valid = addr == rest.start() && rest.end() <= isize::MAX as usize && len != 0;
    if !is_valid || !matches!(advice as i32, libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED) {
        return call.proceed();
    }
    // As in the kernel, a hole is an error that does not stop the rest.
    while !rest.is_empty() && (result == 0 || result == -libc::ENOMEM as isize) {
        let kept = patches::first_in(rest).unwrap_or(AddrRange::saturating(rest.end(), 0));
        let raw = call.proceed_on(between(rest.start(), kept.start()));
        result = if raw == 0 { result } else { raw };
        rest = between(kept.end(), rest.end());
    }
    result
}

#[inline(never)]
fn observe_any(call: Pending<'_>) -> isize {
    if arch::call::FORKS.contains(&(call.request().number() as u32 as usize)) {
        return super::forks::observe(call);
    }
    let mut raw = 0;
    let proceed = &mut || {
        raw = call.proceed();
        kernel::outcome(raw)
    };
    match Call::from_number(call.request().number()) {
        Some(kind) => observe_other(kind, call.request().args(), call.link(), proceed),
        None => _ = proceed(),
    }
    raw
}

fn observe_other(call: Call, args: &[usize; 6], link: &Link, proceed: Proceed<'_>) {
    const IORING_ENTER_REGISTERED_RING: usize = 1 << 4;
    let &[a, b, c, d, _, _] = args;
    match call {
        Call::ProcessMadvise if discards(d as i32) => process_madvise(b, c, proceed),
        // `observe` has taken those that change pages.
        Call::Munmap | Call::Madvise | Call::ProcessMadvise => _ = proceed(),
        Call::Mmap => mmap(args, link, proceed),
        Call::Mremap => mremap(args, proceed),
        Call::Brk => brk(a, proceed),
        Call::Shmat => shmat(a, b, c, proceed),
        Call::Shmdt => shmdt(a, proceed),
        Call::RemapFilePages => _ = replacing(pages(a, b), Backing::Other, proceed),
        Call::Mprotect | Call::PkeyMprotect => mprotect(pages(a, b), c, proceed),
        Call::IoUringSetup => {
            if proceed().is_ok() && !is_making_harmless_ring() {
                verdict::on_ring();
            }
        }
        Call::IoUringEnter => {
            if d & IORING_ENTER_REGISTERED_RING != 0 {
                verdict::on_ring();
            }
            _ = proceed();
        }
        #[cfg(target_arch = "powerpc64")]
        Call::Ipc => ipc(args, proceed),
    }
}

#[inline(always)]
fn pages(addr: usize, len: usize) -> AddrRange {
    AddrRange::saturating(addr, len).to_pages()
}

/// What an `mmap` with these arguments makes.
#[inline(always)]
fn backing(protection: usize, flags: usize) -> Backing {
    const KIND: i32 = libc::MAP_TYPE | libc::MAP_ANONYMOUS;
    if flags as i32 & KIND != libc::MAP_PRIVATE | libc::MAP_ANONYMOUS {
        Backing::Other
    } else if is_accessible(protection) {
        Backing::Anonymous
    } else {
        Backing::Reserved
    }
}

#[inline(always)]
fn is_accessible(protection: usize) -> bool {
    protection as i32 & (libc::PROT_READ | libc::PROT_WRITE) != 0
}

/// The record comes first, so that the misses which the notice causes find it up to date.
fn report_mapped(range: AddrRange, backing: Backing) {
    if !range.is_empty() {
        known::mapped(range, backing);
        report(range, Cause::Mapped);
    }
}

fn between(start: usize, end: usize) -> AddrRange {
    pages(start, end.saturating_sub(start))
}

fn round_up(len: usize, unit: usize) -> usize {
    len.checked_next_multiple_of(unit).unwrap_or(usize::MAX)
}

#[inline(always)]
fn report(range: AddrRange, cause: Cause) {
    if !range.is_empty() {
        notify(Event::new(range, cause));
    }
}

/// The second notice is given even on failure, as a call can fail half way.
#[inline(always)]
fn around(range: AddrRange, cause: Cause, proceed: Proceed<'_>) -> Outcome {
    report(range, cause);
    let outcome = proceed();
    report(range, cause);
    outcome
}

/// For a call that maps over `range`. If it fails it may still have unmapped what was there.
fn replacing(range: AddrRange, backing: Backing, proceed: Proceed<'_>) -> Outcome {
    report(range, Cause::Unmapped);
    known::unmapping(range);
    let outcome = tripwire::around_replacing(range, proceed);
    match outcome {
        Ok(_) => report_mapped(range, backing),
        Err(_) => report(range, Cause::Unmapped),
    }
    outcome
}

#[inline(never)]
fn mmap(args: &[usize; 6], link: &Link, proceed: Proceed<'_>) {
    let &[addr, len, protection, flags, fd, _] = args;
    let has = |flag: i32| flags as i32 & flag != 0;
    let (is_file, is_fixed) = (!has(libc::MAP_ANONYMOUS), has(libc::MAP_FIXED));
    let huge_page = if is_file {
        // Asking costs a system call, so it is done only where pages may be replaced.
        let may_matter = is_fixed && addr & (arch::SMALLEST_HUGE_PAGE - 1) == 0;
        may_matter.then(|| kernel::huge_page_size_of_file(fd)).flatten()
    } else {
        has(libc::MAP_HUGETLB).then(|| {
            match (flags >> libc::MAP_HUGE_SHIFT) & libc::MAP_HUGE_MASK as usize {
                0 => DEFAULT_HUGE_PAGE.load(Relaxed),
                shift => 1 << shift,
            }
        })
    };
    let len = huge_page.map_or(len, |size| round_up(len, size));
    let backing = backing(protection, flags);
    let outcome = if is_fixed {
        replacing(pages(addr, len), backing, proceed)
    } else {
        proceed().inspect(|&addr| report_mapped(pages(addr, len), backing))
    };
    // What is shared can be written at any time, as generated code is, so reading it is no use.
    if is_file
        && !has(libc::MAP_SHARED)
        && protection as i32 & libc::PROT_EXEC != 0
        && let Ok(addr) = outcome
    {
        loading::on_code_mapped(pages(addr, len), args, link);
    }
}

#[inline(never)]
fn mprotect(range: AddrRange, protection: usize, proceed: Proceed<'_>) {
    let may_move = if MPROTECT_MOVES_PAGES.load(Relaxed) { range } else { AddrRange::default() };
    tripwire::on_protection_change(range);
    if !may_move.is_empty() {
        before_discard(may_move);
    }
    if proceed().is_ok() {
        known::protected(range, is_accessible(protection));
    } else {
        // The call may have failed half way.
        known::mapped(range, Backing::Other);
    }
    tripwire::on_protection_change(range);
    report(may_move, Cause::Discarded);
}

#[inline(never)]
fn mremap(&[old, old_len, new_len, flags, target, _]: &[usize; 6], proceed: Proceed<'_>) {
    let unit = kernel::page_size_at(AddrRange::saturating(old, 0).start());
    let (old_len, new_len) = (round_up(old_len, unit), round_up(new_len, unit));
    let may_move = flags & !(libc::MREMAP_MAYMOVE as usize) != 0 || flags != 0 && new_len > old_len;
    let kept = if may_move { 0 } else { new_len };
    let source = pages(old.saturating_add(kept), old_len.saturating_sub(kept));
    let target = pages(target, if flags as i32 & libc::MREMAP_FIXED != 0 { new_len } else { 0 });

    // A length of zero copies a shared mapping.
    let is_anonymous = old_len != 0 && known::Known.is_anonymous(pages(old, old_len));
    let backing = if is_anonymous { Backing::Anonymous } else { Backing::Other };

    // Code that is left in place comes back from its file.
    let emptied = pages(old, if flags as i32 & libc::MREMAP_DONTUNMAP != 0 { old_len } else { 0 });
    let proceed = &mut || tripwire::around_replacing(emptied, proceed);

    known::unmapping(source);
    report(target, Cause::Unmapped);
    match around(source, Cause::Unmapped, &mut || tripwire::around_replacing(target, proceed)) {
        Ok(new) if may_move => report_mapped(pages(new, new_len), backing),
        Ok(new) => report_mapped(
            between(new.saturating_add(old_len), new.saturating_add(new_len)),
            backing,
        ),
        Err(_) => report(target, Cause::Unmapped),
    }
}

#[inline(never)]
fn brk(wanted: usize, proceed: Proceed<'_>) {
    if wanted == 0 {
        _ = proceed();
        return;
    }
    // The page that the break lies in stays.
    let page_end = |addr| round_up(addr, page_size());
    let old = kernel::program_break().map_or(usize::MAX, page_end);
    let dropped = between(page_end(wanted), old);
    known::unmapping(dropped);
    if let Ok(new) = around(dropped, Cause::Unmapped, proceed) {
        report_mapped(between(old, page_end(new)), Backing::Anonymous);
    }
}

#[inline(never)]
fn shmat(id: usize, addr: usize, flags: usize, proceed: Proceed<'_>) {
    let replaces = flags as i32 & libc::SHM_REMAP != 0;
    let size = kernel::segment_size(id);
    // `SHM_RND` rounds down to a page. Without the size the call all but surely fails.
    let addr = addr & !(page_size() - 1);
    let target = pages(addr, if replaces { size.unwrap_or(1) } else { 0 });
    if let Ok(addr) = replacing(target, Backing::Other, proceed) {
        // A segment of huge pages is mapped beyond its stated size.
        let range = size.filter(|_| !replaces).map(|size| pages(addr, size));
        report_mapped(range.unwrap_or_else(|| segment_at(addr)), Backing::Other);
    }
}

#[inline(never)]
fn shmdt(addr: usize, proceed: Proceed<'_>) {
    _ = around(segment_at(addr), Cause::Unmapped, proceed);
}

/// The descriptor is taken to name this process: no other may be told to discard.
#[inline(never)]
fn process_madvise(vector: usize, count: usize, proceed: Proceed<'_>) {
    const BATCH: usize = 16;
    let count = count as u32 as usize; // As for the kernel.
    let count = if count <= libc::UIO_MAXIOV as usize { count } else { 0 };
    // The call may discard the vector itself, so it is read first. A long one is kept as its span.
    let mut span: Option<AddrRange> = None;
    let mut batch = [[0_usize; 2]; BATCH];
    let mut filled = 0;
    for first in (0..count).step_by(BATCH) {
        filled = BATCH.min(count - first);
        let items = batch.get_mut(..filled).unwrap_or_default();
        let from = vector.wrapping_add(first * size_of::<libc::iovec>());
        if !kernel::read_words(from, items.as_flattened_mut()) {
            before_discard(AddrRange::ALL);
            _ = proceed();
            return notify(Event::ANYTHING);
        }
        for range in items.iter().map(|&[addr, len]| pages(addr, len)) {
            span = Some(span.map_or(range, |span| span.hull(range)));
        }
    }
    span.inspect(|span| before_discard(*span));
    _ = tripwire::around_replacing(span.unwrap_or_default(), proceed);
    match span {
        Some(span) if count > BATCH => report(span, Cause::Discarded),
        _ => {
            batch.iter().take(filled).for_each(|&[a, len]| report(pages(a, len), Cause::Discarded))
        }
    }
}

#[cfg(target_arch = "powerpc64")]
#[inline(never)]
fn ipc(&[operation, id, flags, result, addr, _]: &[usize; 6], proceed: Proceed<'_>) {
    const SHMAT: usize = 21;
    const SHMDT: usize = 22;
    match operation & 0xffff {
        SHMAT => shmat(id, addr, flags, &mut || {
            // SAFETY: on success the kernel has just stored the address there.
            proceed().map(|_| unsafe { (result as *const usize).read_unaligned() })
        }),
        SHMDT => shmdt(addr, proceed),
        _ => _ = proceed(),
    }
}
