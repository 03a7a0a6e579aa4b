//! New mappings of code.
//!
//! The dynamic loader's own `mmap` is not on the event path, because the loader itself calls `malloc`
//! around it. No thread can run or unmap the code yet, and its descriptor is at hand, so that is when
//! a library is read and patched. Any other `mmap` is on the path, and only records.

use super::unread::{self, NewCode};
use crate::arch::link::Link;
use monitor_core::AddrRange;
use mrcache_process::Published;
use mrcache_process::heap::{self, NoMemory};

/// Searches and patches a library, given its descriptor. It returns `false` to leave that for later.
type Search = fn(&NewCode, usize) -> bool;

/// The loader's code, and what to do when that maps a library.
static LOADER: Published<(AddrRange, Search)> = Published::empty();

pub(crate) fn follow_loader(code: AddrRange, search: Search) -> Result<(), NoMemory> {
    LOADER.get_or_set(heap::boxed((code, search))?);
    Ok(())
}

/// Whether the call that has come through `link` is the loader's.
#[inline(always)]
pub(super) fn is_loaders(link: &Link) -> bool {
    LOADER.get().is_some_and(|(code, _)| (code.start()..code.end()).contains(&link.resume()))
}

/// Deals with the private, executable mapping of a file that an `mmap` has made of `pages`.
#[inline(never)]
pub(super) fn on_code_mapped(pages: AddrRange, args: &[usize; 6], link: &Link) {
    let &[_, _, protection, _, fd, offset] = args;
    let is_writable = protection as i32 & libc::PROT_WRITE != 0;
    let search = LOADER.get().filter(|_| is_loaders(link)).map(|(_, search)| search);
    if let Some(code) = &NewCode::of(fd, offset as u64, pages, is_writable, search.is_some())
        && !search.is_some_and(|search| search(code, fd))
    {
        unread::add(code);
    }
}
