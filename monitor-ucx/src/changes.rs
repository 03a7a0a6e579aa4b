//! UCX's handlers: which pages each call changes. On the event path: they only record.

use crate::selftest;
use crate::sys::{self, Arguments};
use monitor_core::support::{discards, segment_at};
use monitor_core::{AddrRange, Cause, Event, notify, page_size};
use mrcache_process::keeping_errno;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const FAILED: usize = usize::MAX;
const SMALLEST_HUGE_PAGE: usize = if cfg!(target_arch = "aarch64") { 64 << 10 } else { 2 << 20 };
const LARGEST_HUGE_PAGE: usize = if cfg!(target_arch = "x86_64") { 1 << 30 } else { 16 << 30 };

/// The end of the heap before the latest call. Those who move it take turns.
static OLD_BREAK: AtomicUsize = AtomicUsize::new(0);

/// For a thread that is handed the address before the call returns.
pub(crate) unsafe extern "C" fn before(call: c_int, args: *const Arguments, _: *const c_void) {
    selftest::hear(call);
    // SAFETY: UCX passes the arguments of the call that it names.
    keeping_errno(|| unsafe {
        match call {
            sys::SHMDT => report(segment_at((*args).shmdt.addr), Cause::Unmapped),
            sys::BRK if (*args).brk.addr == 0 => OLD_BREAK.store(program_break(), Relaxed),
            sys::BRK => shrinking(|_| (*args).brk.addr),
            sys::SBRK => shrinking(|old| old.saturating_add_signed((*args).sbrk.increment)),
            _ => dropping(call, args),
        }
    });
}

/// For whatever was registered meanwhile, and for new mappings.
pub(crate) unsafe extern "C" fn after(call: c_int, args: *const Arguments, _: *const c_void) {
    // SAFETY: as in `before`.
    keeping_errno(|| unsafe {
        dropping(call, args);
        let (addr, len) = match call {
            sys::MMAP => ((*args).mmap.result, (*args).mmap.len),
            sys::MREMAP if (*args).mremap.result == FAILED => return,
            sys::MREMAP if (*args).mremap.result == (*args).mremap.addr => {
                let sys::Mremap { addr, old_len, new_len, .. } = (*args).mremap;
                return report(
                    beyond(addr.saturating_add(old_len), addr.saturating_add(new_len)),
                    Cause::Mapped,
                );
            }
            sys::MREMAP => {
                let sys::Mremap { result, new_len, .. } = (*args).mremap;
                (result, perhaps_huge(result, new_len))
            }
            sys::SHMAT if (*args).shmat.result != FAILED => {
                return report(segment_at((*args).shmat.result), Cause::Mapped);
            }
            sys::BRK | sys::SBRK => {
                let (old, new) = (OLD_BREAK.load(Relaxed), program_break());
                report(beyond(new, old), Cause::Unmapped);
                return report(beyond(old, new), Cause::Mapped);
            }
            _ => return,
        };
        if addr != FAILED {
            report(AddrRange::saturating(addr, len), Cause::Mapped);
        }
    });
}

/// Reports the pages that the call's arguments alone say it drops.
///
/// # Safety
///
/// `args` are those of `call`.
unsafe fn dropping(call: c_int, args: *const Arguments) {
    // SAFETY: the caller's promise.
    let (addr, len, cause) = unsafe {
        match call {
            sys::MUNMAP => ((*args).munmap.addr, (*args).munmap.len, Cause::Unmapped),
            sys::MADVISE if discards((*args).madvise.advice) => {
                ((*args).madvise.addr, (*args).madvise.len, Cause::Discarded)
            }
            sys::MMAP if (*args).mmap.flags & libc::MAP_FIXED != 0 => {
                let sys::Mmap { addr, len, flags, .. } = (*args).mmap;
                let is_plain = flags & (libc::MAP_ANONYMOUS | libc::MAP_HUGETLB);
                let is_plain = is_plain == libc::MAP_ANONYMOUS;
                (addr, if is_plain { len } else { perhaps_huge(addr, len) }, Cause::Unmapped)
            }
            sys::MREMAP => {
                let sys::Mremap { addr, old_len, new_len, flags, .. } = (*args).mremap;
                let stays = flags == 0 || flags == libc::MREMAP_MAYMOVE && new_len <= old_len;
                let end = addr.saturating_add(perhaps_huge(addr, old_len));
                let kept = if stays { new_len } else { 0 };
                return report(beyond(addr.saturating_add(kept), end), Cause::Unmapped);
            }
            _ => return,
        }
    };
    report(AddrRange::saturating(addr, len), cause);
}

fn shrinking(wanted: impl FnOnce(usize) -> usize) {
    let old = program_break();
    OLD_BREAK.store(old, Relaxed);
    report(beyond(wanted(old), old), Cause::Unmapped);
}

/// The pages that something which ends at `long` has, and something which ends at `short` lacks.
fn beyond(short: usize, long: usize) -> AddrRange {
    let start = short.checked_next_multiple_of(page_size()).unwrap_or(usize::MAX);
    AddrRange::saturating(start, long.saturating_sub(start))
}

/// The kernel rounds a length up to the mapping's page size, which divides its address.
fn perhaps_huge(addr: usize, len: usize) -> usize {
    match 1_usize << (addr | LARGEST_HUGE_PAGE).trailing_zeros() {
        ..SMALLEST_HUGE_PAGE => len,
        unit => len.checked_next_multiple_of(unit).unwrap_or(usize::MAX),
    }
}

fn program_break() -> usize {
    // SAFETY: asking for address 0 changes nothing. UCX does not hook this function.
    unsafe { libc::syscall(libc::SYS_brk, 0_usize) as usize }
}

fn report(range: AddrRange, cause: Cause) {
    if !range.is_empty() {
        notify(Event::new(range.to_pages(), cause));
    }
}
