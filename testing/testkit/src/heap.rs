//! Making each heap allocation fail in turn.

use crate::in_fork;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// The `#[global_allocator]` of a test that calls [`with_each_allocation_failing`].
pub struct FailingHeap;

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The allocations that fail, by their number.
static FIRST: AtomicUsize = AtomicUsize::new(usize::MAX);
static LAST: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_SPARED: Cell<bool> = const { Cell::new(false) });
// A block that is freed straight after its allocation serves the thread's next request, if that is
// for the same size, as it does in a real allocator. `heap::arc` relies on that.
thread_local!(static LATEST: Cell<usize> = const { Cell::new(0) });
thread_local!(static RETURNED_SIZE: Cell<usize> = const { Cell::new(0) });

// SAFETY: every block is `System`'s.
unsafe impl GlobalAlloc for FailingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let failing = FIRST.load(SeqCst)..=LAST.load(SeqCst);
        let is_spared = RETURNED_SIZE.replace(0) == layout.size() || IS_SPARED.get();
        if !is_spared && failing.contains(&COUNT.fetch_add(1, SeqCst)) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        LATEST.set(block.addr());
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        RETURNED_SIZE.set(if LATEST.replace(0) == block.addr() { layout.size() } else { 0 });
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// For each allocation that any thread makes during `attempt`, forks twice and runs it: with that
/// allocation failing, and with all from that one on failing. Then `check` gets the outcome, with
/// memory to be had again. Returns the number of allocations. Use it inside [`crate::isolated`].
pub fn with_each_allocation_failing<T>(attempt: impl Fn() -> T, check: impl Fn(T)) -> usize {
    let before = COUNT.load(SeqCst);
    drop(std::hint::black_box([0_u8, 1].map(Box::new)));
    assert!(COUNT.load(SeqCst) > before, "`FailingHeap` is not the global allocator");

    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANON);
    // SAFETY: a new page of zeroes, which is never unmapped.
    let has_failed = unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 1, rights, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        &*page.cast::<AtomicBool>()
    };
    let fail = |first: usize, last: usize| {
        println!("failing allocations {first} to {last}");
        in_fork(|| {
            COUNT.store(0, SeqCst);
            LAST.store(last, SeqCst);
            FIRST.store(first, SeqCst);
            let outcome = attempt();
            FIRST.store(usize::MAX, SeqCst);
            LAST.store(0, SeqCst);
            has_failed.store(COUNT.load(SeqCst) > first, SeqCst);
            check(outcome);
        });
        has_failed.load(SeqCst)
    };
    (0..).take_while(|&nth| fail(nth, nth) && fail(nth, usize::MAX)).count()
}

/// Runs a step of such an attempt that is allowed to allocate as ordinary Rust does. None of the
/// calling thread's allocations fails meanwhile.
pub fn with_memory<T>(step: impl FnOnce() -> T) -> T {
    let was_spared = IS_SPARED.replace(true);
    let result = step();
    IS_SPARED.set(was_spared);
    result
}
