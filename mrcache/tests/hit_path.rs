//! A hit takes no lock, allocates nothing, makes no system call and writes to no shared line.
#![cfg(target_arch = "x86_64")]

mod recorder;
mod stepping;

use mrcache::{Access, AcquireOptions, AddrRange, Cache};
use mrcache_process::for_each_mapping;
use recorder::{Recorder, open};
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use stepping::{TRAP_FLAG, on_signal, step_through};
use testkit::{Pages, isolated};

/// Two buffers that share a page, and one alone, so that both kinds of lookup run.
fn buffers(memory: &Pages) -> [AddrRange; 3] {
    [(0, 6000), (6000, 6000), (16384, 4096)]
        .map(|(at, len)| AddrRange::new(memory.addr + at, len).unwrap())
}

fn hit_all(cache: &Cache<Recorder>, buffers: [AddrRange; 3]) {
    let held = buffers.map(|buffer| recorder::take(cache, buffer));
    let with = |access, options| {
        cache.acquire_with(buffers[2].start(), 1, access, options).unwrap().canonical()
    };
    let others = [
        with(Access::LOCAL_WRITE, AcquireOptions::new().argument(1)),
        with(Access::LOCAL_WRITE, AcquireOptions::new().tag(1)),
        with(Access::REMOTE_READ, AcquireOptions::new()),
    ];
    assert!(held.iter().chain(&others).all(|handle| *handle.key() <= 5));
}

/// The thread then has all that it needs for many hits.
fn warm_up(cache: &Cache<Recorder>, buffers: [AddrRange; 3]) {
    (0..100).for_each(|_| hit_all(cache, buffers));
}

#[test]
fn a_hit_runs_no_locked_instruction_no_system_call_and_no_allocator() {
    static FORBIDDEN: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn inspect(_: libc::c_int, _: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        let next = context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize;
        // SAFETY: the thread is about to execute these bytes.
        let is_costly = match unsafe { *(next as *const [u8; 4]) } {
            [0xf0, ..] | [0x66, 0xf0, ..] => true, // lock
            [0x86 | 0x87, ..] | [0x40..=0x4f, 0x86 | 0x87, ..] => true, // xchg
            [0x0f, 0x05, ..] | [0x0f, 0xae, 0xf0, _] => true, // syscall, mfence
            _ => next == libc::malloc as *const () as usize,
        };
        FORBIDDEN.fetch_add(is_costly.into(), Relaxed);
    }
    isolated(|| {
        for monitors in ["memhooks", "memhooks+uffd"] {
            let memory = Pages::new(8);
            let (cache, _) = open(&format!("monitors={monitors}"));
            let forbidden_in = |body: &dyn Fn()| {
                step_through(inspect, body);
                FORBIDDEN.swap(0, Relaxed)
            };
            warm_up(&cache, buffers(&memory));
            assert!(forbidden_in(&|| _ = cache.counters()) > 0, "a lock is noticed");
            assert_eq!(forbidden_in(&|| hit_all(&cache, buffers(&memory))), 0);
        }
    });
}

#[repr(align(4096))]
struct Writes {
    count: AtomicUsize,
    addresses: [AtomicUsize; 511],
}

static WRITES: Writes =
    Writes { count: AtomicUsize::new(0), addresses: [const { AtomicUsize::new(0) }; 511] };

fn protect(range: AddrRange, writable: bool) {
    let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
    // SAFETY: a write to what is protected here faults into a handler that lets it through.
    assert_eq!(unsafe { libc::mprotect(range.start() as *mut _, range.len(), protection) }, 0);
}

fn page_at(addr: usize) -> AddrRange {
    AddrRange::saturating(addr & !4095, 4096)
}

/// The cache lines that `body` writes, but for those of the threads' stacks.
fn lines_written(stacks: &[usize], body: impl FnOnce()) -> BTreeSet<usize> {
    extern "C" fn let_through(
        _: libc::c_int,
        fault: &libc::siginfo_t,
        context: &mut libc::ucontext_t,
    ) {
        // SAFETY: this signal has an address.
        let addr = unsafe { fault.si_addr() } as usize;
        WRITES.addresses[WRITES.count.fetch_add(1, Relaxed)].store(addr, Relaxed);
        protect(page_at(addr), true);
        context.uc_mcontext.gregs[libc::REG_EFL as usize] |= TRAP_FLAG;
    }
    extern "C" fn close_again(_: libc::c_int, _: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        protect(page_at(WRITES.addresses[WRITES.count.load(Relaxed) - 1].load(Relaxed)), false);
        context.uc_mcontext.gregs[libc::REG_EFL as usize] &= !TRAP_FLAG;
    }
    on_signal(libc::SIGSEGV, let_through);
    on_signal(libc::SIGTRAP, close_again);
    let log = page_at(&raw const WRITES as usize);
    let mut ranges = Vec::with_capacity(1000);
    for_each_mapping(|mapping| {
        let (start, end) = (mapping.range.start(), mapping.range.end());
        if mapping.writable && !stacks.iter().any(|stack| (start..end).contains(stack)) {
            let parts = if mapping.range.contains(log) {
                [(start, log.start()), (log.end(), end)]
            } else {
                [(start, end), (end, end)]
            };
            ranges.extend(parts.map(|(start, end)| AddrRange::saturating(start, end - start)));
        }
        ControlFlow::Continue(())
    })
    .unwrap();
    ranges.iter().for_each(|range| protect(*range, false));
    body();
    ranges.iter().for_each(|range| protect(*range, true));
    WRITES.addresses[..WRITES.count.swap(0, Relaxed)]
        .iter()
        .map(|addr| addr.load(Relaxed) / 128)
        .collect()
}

#[test]
fn two_threads_that_hit_the_same_entries_write_to_no_common_line() {
    // A forked child has no threads but ours.
    isolated(|| {
        testkit::in_fork(|| {
            let memory = Pages::new(8);
            let (cache, _) = open("background=off");
            warm_up(&cache, buffers(&memory));
            let clone = || drop(recorder::take(&cache, buffers(&memory)[0]).clone());
            let (turn, all_here, stacks) =
                (Mutex::new(()), Barrier::new(2), Mutex::new(Vec::new()));
            let observe = || {
                warm_up(&cache, buffers(&memory));
                // SAFETY: no preconditions. The thread's control block is on its stack.
                stacks.lock().unwrap().push(unsafe { libc::pthread_self() } as usize);
                all_here.wait();
                let turn = turn.lock().unwrap();
                let stacks = stacks.lock().unwrap().clone();
                let lines = (
                    lines_written(&stacks, || hit_all(&cache, buffers(&memory))),
                    lines_written(&stacks, clone),
                );
                drop(turn);
                all_here.wait();
                lines
            };
            let (ours, theirs) = std::thread::scope(|scope| {
                let other = scope.spawn(observe);
                (observe(), other.join().unwrap())
            });
            assert!(!ours.0.is_empty() && ours.0.is_disjoint(&theirs.0));
            assert!(!ours.1.is_disjoint(&theirs.1), "a clone does share a line");
        });
    });
}
