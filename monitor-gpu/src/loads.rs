//! Counting the libraries that the process has loaded, as a rule without a lock.
//!
//! `dl_iterate_phdr` reports the count, but under a lock that glibc does not reset in a forked
//! child: taken on every miss, it would leave some children unable to miss, or to load a library.
//!
//! glibc keeps the count in `_rtld_global`, at an offset that varies. So, under the lock, we note
//! every word of that object that equals the count. The count is one of them, and so whenever
//! they agree, their value is the count. When they do not, we ask again and drop the impostors.
//! Without that object (musl, a static program) every call asks.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

/// The loader's state, or null if it is not known.
static WORDS: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());
/// The number of words there.
static LEN: AtomicUsize = AtomicUsize::new(UNKNOWN);
const UNKNOWN: usize = usize::MAX;
/// Up to four indices of words that may be the count, of 16 bits each, none 0.
static CANDIDATES: AtomicU64 = AtomicU64::new(0);

/// A number that grows whenever a library is loaded.
#[inline]
pub(crate) fn count() -> u64 {
    agreed().unwrap_or_else(ask)
}

#[inline]
fn agreed() -> Option<u64> {
    let mut values = unpack(CANDIDATES.load(Acquire)).map(word);
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}

fn unpack(packed: u64) -> impl Iterator<Item = usize> {
    (0..4).map(move |n| usize::from((packed >> (16 * n)) as u16)).take_while(|&index| index != 0)
}

fn word(index: usize) -> u64 {
    // SAFETY: every index is below `LEN`, which is published after `WORDS`. The loader's state is
    // aligned and is never unmapped.
    unsafe { &*WORDS.load(Relaxed).add(index) }.load(Relaxed)
}

#[cold]
fn ask() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `ask` its own variable.
        unsafe {
            narrow((*info).dlpi_adds);
            out.cast::<u64>().write((*info).dlpi_adds);
        }
        1
    }
    if LEN.load(Acquire) == UNKNOWN {
        let (words, len) = loader_state().unwrap_or((std::ptr::null_mut(), 0));
        WORDS.store(words, Relaxed);
        LEN.store(len, Release);
    }
    let mut count = 0u64;
    // SAFETY: the callback matches its argument.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// Keeps the candidates that equal `count`. The loader's lock is held, so the count stands still.
fn narrow(count: u64) {
    let pack = |packed: u64, index| (packed >> 48 == 0).then_some(packed << 16 | index as u64);
    let is_count = |index: &usize| word(*index) == count;
    let packed = match CANDIDATES.load(Acquire) {
        0 => (1..LEN.load(Acquire)).filter(is_count).try_fold(0, pack),
        known => unpack(known).filter(is_count).try_fold(0, pack),
    };
    // With too many to note, none is.
    CANDIDATES.store(packed.unwrap_or(0), Release);
}

#[cfg(target_env = "gnu")]
fn loader_state() -> Option<(*mut AtomicU64, usize)> {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut info = std::mem::MaybeUninit::uninit();
    let mut symbol: *const libc::Elf64_Sym = std::ptr::null();
    // SAFETY: both calls only look up. `dladdr1` sets `symbol` to null or into the loader's table.
    unsafe {
        let state = libc::dlsym(libc::RTLD_DEFAULT, c"_rtld_global".as_ptr());
        if state.is_null() || cfg!(not(target_pointer_width = "64")) {
            return None;
        }
        libc::dladdr1(state, info.as_mut_ptr(), (&raw mut symbol).cast(), RTLD_DL_SYMENT);
        let len = u16::try_from(symbol.as_ref()?.st_size / 8).ok()?;
        Some((state.cast(), len.into()))
    }
}

#[cfg(not(target_env = "gnu"))]
fn loader_state() -> Option<(*mut AtomicU64, usize)> {
    None
}

#[cfg(all(test, target_env = "gnu", not(target_feature = "crt-static")))]
mod tests {
    #[test]
    fn the_count_is_soon_read_without_the_lock() {
        testkit::isolated(|| {
            let count = super::ask();
            assert_eq!(super::agreed(), Some(count));
        });
    }
}
