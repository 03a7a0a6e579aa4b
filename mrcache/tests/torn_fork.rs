//! A fork copies pinned pages one by one, while other threads go on writing to them. So the child's
//! heap is no snapshot, and what the library reads there must be sound all the same.

use mrcache::monitor::{Event, InlineSubscriber, notify, subscribe_inline};
use mrcache::{Access, AddrRange, Registrar, Request};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{eventually, in_fork, isolated, skip};
use uring_reg::Uring;

/// Lower than the program's other memory, so that a fork copies it first.
const ARENA: usize = 1 << 32;
const ARENA_LEN: usize = 4 << 20;
const BLOCK: usize = 256;
const POISON: u8 = 0xdd;

thread_local! {
    /// How many blocks this thread has taken from the arena, if it does.
    static TAKEN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Scatters one thread's few, small blocks over the arena, and poisons them when they are freed.
struct Scattering;

// SAFETY: that thread frees each block long before its place comes round again.
unsafe impl GlobalAlloc for Scattering {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let Some(taken) = TAKEN.get() else { return unsafe { System.alloc(layout) } };
        TAKEN.set(Some(taken + 1));
        (ARENA + taken * 6151 * BLOCK % ARENA_LEN) as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            match block as usize {
                addr if addr.wrapping_sub(ARENA) < ARENA_LEN => block.write_bytes(POISON, BLOCK),
                _ => System.dealloc(block, layout),
            }
        }
    }
}

#[global_allocator]
static HEAP: Scattering = Scattering;

struct Count(&'static AtomicUsize);

// SAFETY: it only changes an atomic.
unsafe impl InlineSubscriber for Count {
    fn on_event(&self, _: Event) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_child_finds_its_subscribers_while_others_come_and_go_in_pinned_pages() {
    static HEARD: AtomicUsize = AtomicUsize::new(0);
    static IGNORED: AtomicUsize = AtomicUsize::new(0);
    static ROUNDS: AtomicUsize = AtomicUsize::new(0);
    isolated(|| {
        let uring = match Uring::new() {
            Ok(uring) => uring,
            Err(why) => return skip(&why.to_string()),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the mapping is new, and replaces nothing.
        unsafe {
            let arena =
                libc::mmap(ARENA as _, ARENA_LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_eq!(arena as usize, ARENA);
            arena.write_bytes(POISON, ARENA_LEN);
        }
        let request = Request::new(AddrRange::saturating(ARENA, ARENA_LEN), Access::LOCAL_WRITE);
        let _pin = uring.register(&request).unwrap();

        let _ours = subscribe_inline(AddrRange::ALL, Count(&HEARD)).unwrap();
        std::thread::spawn(|| {
            TAKEN.set(Some(0));
            let mut others = [const { None }; 3];
            loop {
                let round = ROUNDS.fetch_add(1, SeqCst);
                others[round % 3] = subscribe_inline(AddrRange::ALL, Count(&IGNORED)).ok();
            }
        });
        for _ in 0..100 {
            let before = ROUNDS.load(SeqCst);
            eventually("the other thread runs", || ROUNDS.load(SeqCst) > before + 3);
            in_fork(|| {
                notify(Event::ANYTHING);
                assert_eq!(HEARD.load(SeqCst), 1);
            });
        }
    });
}
