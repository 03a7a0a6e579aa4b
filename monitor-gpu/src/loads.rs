//! Reading the dynamic loader's list of libraries without its lock, which no request may take.
//!
//! **Has anything been loaded?** glibc counts loads in `_rtld_global`, at an offset that varies.
//! So once, under the lock, we note every word of that object which equals the count. The count is
//! one of them, so nothing has been loaded while none of them changes, and no more libraries than
//! the largest increase among them.
//!
//! **What has?** The list is the one that debuggers read. Another thread may free a node under us,
//! so the kernel copies each one, and a link counts only if it is there in both directions. New
//! libraries join at the end. If as many follow an earlier end as can have been loaded since, they
//! are all that is new; otherwise the whole list is read.
//!
//! musl and a static glibc have no such object. musl gives the count without taking any lock, and never
//! holds one while it runs the program's code. A static glibc does, so there loads go unnoticed, and a
//! driver is looked for only as a cache opens.

use crate::combine;
use mrcache_process::read_words;
use std::ffi::{CStr, c_int, c_void};
use std::ops::ControlFlow;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};

/// There are two or three as a rule.
const MOST_WORDS: usize = 8;
/// How often the list is read again because a node has gone under us.
const TRIES: usize = 8;

/// The words that may be the count, and then nulls.
static WORDS: [AtomicPtr<AtomicU64>; MOST_WORDS] = [const { AtomicPtr::new(null_mut()) }; _];
/// The list's first node, which never changes. It is 0 if the list cannot be read without the lock.
static HEAD: AtomicUsize = AtomicUsize::new(0);
static IS_STATIC_GLIBC: AtomicBool = AtomicBool::new(false);
static DEBUG: AtomicPtr<Debug> = AtomicPtr::new(null_mut());

/// The public part of a `struct link_map`.
#[repr(C)]
struct Node {
    base: usize,
    name: usize,
    dynamic: usize,
    next: usize,
    previous: usize,
}

/// The start of a `struct r_debug`.
#[repr(C)]
struct Debug {
    version: c_int,
    first: usize,
    breakpoint: usize,
    state: AtomicI32,
}

/// Where the list ended at some moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    counts: [u64; MOST_WORDS],
    last: usize,
}

/// The kernel refuses to copy memory, or the list never stands still.
pub(crate) struct Unreadable;

/// Says where the list ends, and on its first call learns how to read it. It takes the lock.
pub(crate) fn mark() -> Mark {
    let (state, mut mark) = (loader_state(), Mark::default());
    IS_STATIC_GLIBC.store(cfg!(target_env = "gnu") && state.is_none(), Relaxed);
    under_lock(|count| {
        let Some((words, ours)) = state else { return };
        // SAFETY: nodes are linked and unlinked only under the lock.
        let end = |link: fn(&Node) -> usize| unsafe {
            let step = |node: &usize| Some(link(&*(*node as *const Node))).filter(|it| *it != 0);
            std::iter::successors(Some(ours), step).last().unwrap_or(ours)
        };
        let counters = || words.iter().filter(|word| word.load(Relaxed) == count);
        if !is_lock_free() && (1..=MOST_WORDS).contains(&counters().count()) {
            for (place, word) in WORDS.iter().zip(counters()) {
                place.store(std::ptr::from_ref(word).cast_mut(), Relaxed);
            }
            HEAD.store(end(|node| node.previous), Release);
        }
        mark = Mark { counts: counts(), last: end(|node| node.next) };
    });
    mark
}

/// Whether [`version`] and [`visit_since`] work without the lock.
#[inline]
pub(crate) fn is_lock_free() -> bool {
    HEAD.load(Acquire) != 0
}

/// A number that changes whenever a library is loaded.
#[inline]
pub(crate) fn version() -> u64 {
    if is_lock_free() {
        return words().fold(0, combine);
    }
    let mut version = 0;
    if !IS_STATIC_GLIBC.load(Relaxed) {
        under_lock(|count| version = count);
    }
    version
}

/// Whether the loader is in the middle of a change. A child that was forked then stays so for
/// good, and glibc aborts it if it opens a library.
pub(crate) fn is_changing() -> bool {
    // SAFETY: null, or the loader's own structure, which is never unmapped.
    unsafe { DEBUG.load(Relaxed).as_ref() }.is_some_and(|debug| debug.state.load(Relaxed) != 0)
}

#[inline]
fn words() -> impl Iterator<Item = u64> {
    // SAFETY: null, or a word of the loader's state, which is never unmapped.
    WORDS.iter().map_while(|word| unsafe { word.load(Relaxed).as_ref() }).map(|it| it.load(Acquire))
}

fn counts() -> [u64; MOST_WORDS] {
    let mut words = words();
    std::array::from_fn(|_| words.next().unwrap_or(0))
}

/// Visits the path of each library that was loaded after `since` and is still there, and perhaps
/// others, some of them twice. Unless `visit` breaks, it says where the list has ended.
pub(crate) fn visit_since<B>(
    since: Mark,
    mut visit: impl FnMut(&CStr) -> ControlFlow<B>,
) -> Result<ControlFlow<B, Mark>, Unreadable> {
    let head = HEAD.load(Acquire);
    for first in [since.last].into_iter().chain([head; TRIES]).filter(|node| *node != 0) {
        let before = counts();
        let (last, followers) = match walk(first, &mut visit) {
            Some(ControlFlow::Continue(end)) => end,
            Some(ControlFlow::Break(found)) => return Ok(ControlFlow::Break(found)),
            None => continue,
        };
        let loads = before.iter().zip(since.counts).map(|(now, then)| now.saturating_sub(then));
        let is_still = counts() == before;
        if first == head || is_still && loads.max() == Some(followers) {
            // Without the right counts for this end, the next walk cannot start from it.
            let last = if is_still { last } else { 0 };
            return Ok(ControlFlow::Continue(Mark { counts: before, last }));
        }
    }
    Err(Unreadable)
}

/// Visits the nodes after `first`, and gives the last node and their number. `None` if a link is
/// broken.
fn walk<B>(
    first: usize,
    visit: &mut impl FnMut(&CStr) -> ControlFlow<B>,
) -> Option<ControlFlow<B, (usize, u64)>> {
    let (mut addr, mut node, mut followers) = (first, read_node(first)?, 0);
    let mut path = [0; libc::PATH_MAX as usize];
    while node.next != 0 {
        let next = read_node(node.next).filter(|next| next.previous == addr)?;
        if let ControlFlow::Break(found) = visit(read_path(next.name, &mut path)?) {
            return Some(ControlFlow::Break(found));
        }
        (addr, node, followers) = (node.next, next, followers + 1);
    }
    // `free` may have cleared the link of a node that was not the last.
    (followers == 0 || read_node(node.previous)?.next == addr)
        .then_some(ControlFlow::Continue((addr, followers)))
}

fn read_node(addr: usize) -> Option<Node> {
    let [base, name, dynamic, next, previous] = read_words(addr)?;
    Some(Node { base, name, dynamic, next, previous })
}

fn read_path(addr: usize, buffer: &mut [u8]) -> Option<&CStr> {
    // Aligned pieces, so that none crosses into a page that the string does not reach.
    const PIECE: usize = 32 * size_of::<usize>();
    let mut places = buffer.iter_mut();
    for start in (addr - addr % PIECE..usize::MAX).step_by(PIECE) {
        let bytes = read_words::<32>(start)?.into_iter().flat_map(usize::to_ne_bytes);
        for byte in bytes.skip(addr.saturating_sub(start)) {
            *places.next()? = byte;
            if byte == 0 {
                return CStr::from_bytes_until_nul(buffer).ok();
            }
        }
    }
    None
}

/// Gives `body` the count of loads, while the loader's lock keeps the list still.
#[cold]
fn under_lock<F: FnMut(u64)>(mut body: F) {
    unsafe extern "C" fn first<F: FnMut(u64)>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        body: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `under_lock` its closure.
        unsafe { (*body.cast::<F>())((*info).dlpi_adds) };
        1
    }
    // SAFETY: the callback matches its argument.
    unsafe { libc::dl_iterate_phdr(Some(first::<F>), (&raw mut body).cast()) };
}

/// The words of the loader's state, and the node of the object that this code is in.
#[cfg(all(target_env = "gnu", target_pointer_width = "64"))]
fn loader_state() -> Option<(&'static [AtomicU64], usize)> {
    use mrcache_process::Library;
    const RTLD_DL_SYMENT: c_int = 1;
    const RTLD_DL_LINKMAP: c_int = 2;
    let ask = |addr: *const c_void, what| {
        let (mut info, mut answer) = (std::mem::MaybeUninit::uninit(), null_mut());
        // SAFETY: the call only looks up, and fills the two values.
        unsafe { libc::dladdr1(addr, info.as_mut_ptr(), &mut answer, what) };
        std::ptr::NonNull::new(answer)
    };
    let state = Library::GLOBAL.address(c"_rtld_global")?;
    DEBUG.store(Library::GLOBAL.address(c"_r_debug")?.as_ptr().cast(), Relaxed);
    let symbol = ask(state.as_ptr(), RTLD_DL_SYMENT)?.cast::<libc::Elf64_Sym>();
    let ours = ask((&raw const HEAD).cast(), RTLD_DL_LINKMAP)?;
    // SAFETY: the symbol has the size of the state, which is aligned and is never unmapped.
    let words = unsafe {
        std::slice::from_raw_parts(state.as_ptr().cast(), symbol.as_ref().st_size as usize / 8)
    };
    Some((words, ours.as_ptr() as usize))
}

#[cfg(not(all(target_env = "gnu", target_pointer_width = "64")))]
fn loader_state() -> Option<(&'static [AtomicU64], usize)> {
    None
}

#[cfg(all(test, target_env = "gnu", not(target_feature = "crt-static")))]
mod tests {
    use super::*;

    fn news(since: Mark) -> (Vec<String>, Mark) {
        let mut paths = Vec::new();
        let note = |path: &CStr| {
            paths.push(path.to_string_lossy().into_owned());
            ControlFlow::<()>::Continue(())
        };
        let end = visit_since(since, note).ok().and_then(ControlFlow::continue_value);
        (paths, end.expect("the list can be read"))
    }

    #[test]
    fn only_what_is_new_is_read_unless_that_may_not_be_all() {
        testkit::isolated(|| {
            // SAFETY: these are parts of glibc.
            let load = |name| unsafe { libloading::Library::new(name) }.unwrap();
            let (start, before) = (mark(), version());
            assert!(is_lock_free() && !is_changing());
            assert_eq!(news(start).0, [""; 0]);

            let first = load("libanl.so.1");
            let (paths, end) = news(start);
            assert!(version() != before && paths.len() == 1, "{paths:?}");
            assert!(paths[0].ends_with("/libanl.so.1"), "{paths:?}");

            drop(first);
            let _second = load("libBrokenLocale.so.1");
            let (paths, _) = news(end);
            assert!(paths.iter().any(|path| path.ends_with("/libBrokenLocale.so.1")), "{paths:?}");
        });
    }
}
