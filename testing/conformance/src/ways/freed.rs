//! Pages that the allocator, libc or the dynamic loader gives back on its own.

use crate::allocator::trim;
use crate::library::load;
use crate::outcome::{Attempt, Setback};
use crate::route::Route;
use crate::span::{PAGES, Span};
use crate::trial::Trial;
use crate::way::Way;
use std::hint::black_box;
use std::thread;
use testkit::page_size;

/// Above the largest threshold from which glibc maps a block on its own.
const LARGE: usize = 40 << 20;
/// Below the smallest.
const SMALL: usize = 100 << 10;

pub(super) const WAYS: &[Way] = &[
    Way::new("free-large", "`free` of a large block", |trial| reuse(trial, LARGE, 1, drop))
        .by_libc(),
    Way::new("free-many", "`free` of many blocks, which shrinks the heap", |trial| {
        reuse(trial, SMALL, 800, drop)
    })
    .by_libc(),
    Way::new("free-in-thread", "the same in another thread's heap", |trial| {
        let trial = &*trial;
        thread::scope(|scope| scope.spawn(|| reuse(trial, SMALL, 400, drop)).join())
            .expect("the thread does not panic")
    })
    .by_libc(),
    Way::new("trim", "`malloc_trim`, or the allocator's like, under a block in use", |trial| {
        reuse(trial, SMALL, 800, |mut blocks| {
            let _top = blocks.pop();
            drop(blocks);
            trim();
        })
    })
    .by_libc(),
    Way::new("realloc", "`realloc` of a large block", |trial| {
        reuse(trial, LARGE, 1, |mut blocks| {
            blocks[0].shrink_to(1);
            black_box(blocks);
        })
    })
    .by_libc(),
    Way::new("thread-stack", "the stack of a thread that has ended", reused_stack).by_libc(),
    Way::new("dlclose", "`dlclose`", unloaded_library).by_libc().unknown_to_ucx(),
];

/// Caches a page in the middle of some blocks, lets `free` dispose of them, and allocates until
/// the page comes back.
fn reuse(trial: &Trial, size: usize, count: usize, free: impl FnOnce(Vec<Vec<u8>>)) -> Attempt {
    let allocate = || black_box(Vec::<u8>::with_capacity(size));
    let extent = |block: &Vec<u8>| Span { addr: block.as_ptr() as usize, len: size };
    let mut again = Vec::with_capacity(4 * count);
    // What the cache allocates goes into this hole, and so does not hold up the top of the heap.
    let hole = black_box(Vec::<u8>::with_capacity(SMALL));
    let blocks: Vec<_> = (0..count).map(|_| allocate()).collect();
    drop(hole);
    let middle = extent(&blocks[count / 2]).addr + size / 2;
    let span = Span { addr: middle, len: 256 };
    let primed = trial.prime(span)?;
    free(blocks);
    while again.len() < again.capacity() {
        again.push(allocate());
        if again.last().is_some_and(|block| extent(block).range().contains(span.range())) {
            return primed.verdict();
        }
    }
    // An allocator that never takes an address twice has left it to others.
    let pages = span.range().to_pages();
    Span { addr: pages.start(), len: pages.len() }.fill(Route::Unheard)?;
    primed.verdict()
}

/// glibc keeps the stack for the next thread, but discards all but its top.
fn reused_stack(trial: &mut Trial) -> Attempt {
    fn on_stack<T: Send>(body: impl FnOnce(Span) -> T + Send) -> T {
        let in_thread = || {
            let mut buffer = [0_u8; 1 << 19];
            let result = body(Span { addr: buffer.as_mut_ptr() as usize, len: buffer.len() });
            black_box(&buffer);
            result
        };
        thread::scope(|scope| scope.spawn(in_thread).join()).expect("the thread does not panic")
    }
    let trial = &*trial;
    let primed = on_stack(|stack| trial.prime(Span { addr: stack.addr + (1 << 17), len: 256 }))?;
    on_stack(|stack| {
        if !stack.range().contains(primed.span.range()) {
            return Err(Setback::Again("the next thread got another stack"));
        }
        primed.verdict()
    })
}

fn unloaded_library(trial: &mut Trial) -> Attempt {
    let (library, buffer) =
        load(include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so")), c"buffer")?;
    // The buffer's first page may be the file's.
    let span = Span { addr: buffer.next_multiple_of(page_size()), len: 0 }.pages(0, PAGES - 1);
    trial.judge(span, || {
        // SAFETY: nothing of the library is in use.
        unsafe { libc::dlclose(library) };
        span.fill(Route::Unheard)
    })
}
