//! Each call gives its events, and no others.

use crate::recorder::{assert_discard_is_heard, events_of};
use crate::routes::{Change, ROUTES};
use crate::{hooked, miss, range_of};
use monitor_core::{AddrRange, Cause, Event, InlineSubscriber, subscribe_inline};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{Pages, page_size};

#[test]
fn every_route_is_reported_and_spares_its_neighbours() {
    hooked(|| {
        for (name, prepare) in ROUTES {
            let Change { changed, kept, run } = prepare();
            let events = events_of(run);
            let covering = events.iter().filter(|event| event.range().contains(changed)).count();
            let is_discard = ["MADV", "madvise", "advice"].iter().any(|word| name.contains(word));
            assert!(covering >= if is_discard { 1 } else { 2 }, "{name} of {changed}: {events:?}");
            // An emulator has no call with which to read a vector safely.
            let is_blind = name.starts_with("process_madvise") && events[0] == Event::ANYTHING;
            let is_emulated = std::env::var("TESTKIT_RUNNER").is_ok_and(|run| run.contains("qemu"));
            let reaches = |event: &Event| kept.is_some_and(|kept| event.range().overlaps(kept));
            assert!(is_blind && is_emulated || !events.iter().any(reaches), "{name}: {events:?}");
        }
    });
}

#[test]
fn one_notice_comes_before_the_pages_go_and_one_after() {
    /// Shifts in the page's first byte at each event.
    struct Peek(usize, AtomicUsize);
    unsafe impl InlineSubscriber for Peek {
        fn on_event(&self, _: Event) {
            let byte = unsafe { (self.0 as *const u8).read_volatile() };
            self.1.store(self.1.load(SeqCst) << 8 | usize::from(byte), SeqCst);
        }
    }
    hooked(|| {
        let pages = Pages::new(1);
        unsafe { (pages.addr as *mut u8).write_volatile(0xaa) };
        let peek = Arc::new(Peek(pages.addr, 0.into()));
        let _subscription = subscribe_inline(range_of(&pages), peek.clone()).unwrap();
        pages.replace(0, 1);
        assert_eq!(peek.1.load(SeqCst), 0xaa00);

        // The one notice of a discard comes after it.
        unsafe { (pages.addr as *mut u8).write_volatile(0xbb) };
        peek.1.store(1, SeqCst);
        pages.discard(0, 1);
        assert_eq!(peek.1.load(SeqCst), 0x0100);
    });
}

#[test]
fn a_new_mapping_is_reported() {
    hooked(|| {
        let mut pages = None;
        let events = events_of(|| pages = Some(Pages::new(3)));
        assert_eq!(events, [Event::new(range_of(&pages.unwrap()), Cause::Mapped)]);
    });
}

#[test]
fn mapping_over_pages_is_first_reported_as_unmapping_them() {
    hooked(|| {
        let pages = Pages::new(1);
        let causes = events_of(|| pages.replace(0, 1)).into_iter().map(Event::cause);
        assert_eq!(causes.collect::<Vec<_>>(), [Cause::Unmapped, Cause::Mapped]);
    });
}

#[test]
fn harmless_calls_are_not_reported() {
    hooked(|| {
        let pages = Pages::new(2);
        let (at, len) = (pages.addr as *mut libc::c_void, pages.len);
        let events = events_of(|| unsafe {
            for advice in [libc::MADV_DONTFORK, libc::MADV_DOFORK, libc::MADV_HUGEPAGE] {
                libc::madvise(at, len, advice);
            }
            libc::mprotect(at, len, libc::PROT_READ);
            libc::mremap(at, len, len, libc::MREMAP_MAYMOVE);
            libc::munmap(at, 0);
            libc::syscall(libc::SYS_brk, 0_usize);
        });
        assert_eq!(events, []);
    });
}

#[test]
fn the_hooks_work_in_a_forked_child() {
    hooked(|| {
        testkit::in_fork(|| {
            monitor_memhooks::MONITOR.start().unwrap();
            miss().unwrap();
            assert_discard_is_heard();
        });
    });
}

/// `MAP_NORESERVE` lets these be mapped on a machine that has set no huge page aside.
#[test]
fn lengths_are_rounded_up_to_huge_pages() {
    const HUGE: usize = 2 << 20;
    hooked(|| unsafe {
        let area = Pages::new(4 * HUGE / page_size());
        let at = area.addr.next_multiple_of(HUGE) as *mut libc::c_void;
        let other = at.byte_add(HUGE);
        let map = |flags, fd| {
            let flags = flags | libc::MAP_FIXED | libc::MAP_NORESERVE | libc::MAP_SHARED;
            libc::mmap(at, 1, libc::PROT_READ, flags, fd, 0) == at
        };
        let huge = libc::MAP_HUGETLB | libc::MAP_ANONYMOUS;
        if !map(huge | libc::MAP_HUGE_2MB, -1) {
            return testkit::skip("this kernel has no 2 MiB huge pages");
        }
        let flags = libc::MFD_HUGETLB | libc::MFD_HUGE_2MB;
        let fd = libc::syscall(libc::SYS_memfd_create, c"huge".as_ptr(), flags) as i32;
        let ranges = |action: &dyn Fn()| -> Vec<_> {
            events_of(action).into_iter().map(Event::range).collect()
        };
        let [first, second] = [at, other].map(|at| AddrRange::saturating(at as usize, HUGE));
        assert_eq!(ranges(&|| assert!(map(huge | libc::MAP_HUGE_2MB, -1))), [first; 2]);
        assert_eq!(ranges(&|| assert!(map(huge, -1))), [first; 2]);
        assert_eq!(ranges(&|| assert!(map(0, fd))), [first; 2]);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        let moved = ranges(&|| _ = libc::mremap(at, 1, 1, flags, other));
        assert_eq!(moved, [second, first, first, second]);
    });
}

/// glibc discards an ending thread's stack through a site that no program calls by name.
#[test]
fn a_dying_thread_is_heard() {
    struct Count(AtomicUsize);
    unsafe impl InlineSubscriber for Count {
        fn on_event(&self, event: Event) {
            self.0.fetch_add((event.cause() != Cause::Mapped).into(), SeqCst);
        }
    }
    extern "C" fn deep_in_stack(_: *mut libc::c_void) -> *mut libc::c_void {
        let local = 0_u8;
        let addr = &raw const local as usize - (512 << 10);
        let count = Arc::new(Count(0.into()));
        let subscription = subscribe_inline(AddrRange::saturating(addr, 1), count.clone());
        std::mem::forget(subscription.unwrap());
        Arc::into_raw(count).cast_mut().cast()
    }
    hooked(|| unsafe {
        let (mut attributes, mut thread, mut count) =
            (std::mem::zeroed(), std::mem::zeroed(), null_mut());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 2 << 20);
        assert_eq!(libc::pthread_create(&mut thread, &attributes, deep_in_stack, null_mut()), 0);
        libc::pthread_join(thread, &mut count);
        assert!((*count.cast::<Count>()).0.load(SeqCst) >= 1);
    });
}
