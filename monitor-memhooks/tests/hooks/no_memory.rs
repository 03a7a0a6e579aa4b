//! Each heap allocation fails in turn.

use crate::miss;
use crate::patchers::{divert_madvise, overwrite, silence_madvise};
use crate::recorder::{assert_discard_is_heard, events_of};
use monitor_core::{AddrRange, Event, InlineSubscriber, Refusal, subscribe_inline};
use monitor_memhooks::MONITOR;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use testkit::{FailingHeap, Pages, isolated, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

fn blames_memory(refusal: &Refusal) -> bool {
    refusal.to_string().contains(" memory")
}

/// Whether the wrappers are heard. They lie in several pages, and must all agree.
fn is_hooked() -> bool {
    let page = Pages::new(1);
    let (at, odd) = (page.addr as *mut libc::c_void, (page.addr + 1) as *mut libc::c_void);
    let calls: [&dyn Fn(); _] = unsafe {
        [
            &|| _ = libc::posix_madvise(at, 1, libc::MADV_FREE),
            &|| _ = libc::munmap(odd, 1),
            &|| _ = libc::mremap(odd, 1, 1 << 20, libc::MREMAP_MAYMOVE),
            &|| _ = libc::shmdt(at),
        ]
    };
    let heard = calls.map(|call| !events_of(call).is_empty());
    assert_eq!(heard, [heard[0]; _]);
    heard[0]
}

#[test]
fn starting_hooks_all_or_nothing_and_can_be_repeated() {
    isolated(|| {
        let check = |started: Result<(), Refusal>| {
            assert!(started.as_ref().err().is_none_or(blames_memory), "{started:?}");
            assert!(is_hooked() || started.is_err());
            assert_eq!(miss().is_ok(), started.is_ok());
            MONITOR.start().unwrap();
            assert!(is_hooked());
        };
        assert!(with_each_allocation_failing(|| MONITOR.start(), check) > 20);
    });
}

#[test]
fn a_miss_that_must_patch_again_flushes_whatever_happens() {
    struct Flushed(AtomicBool);
    unsafe impl InlineSubscriber for Flushed {
        fn on_event(&self, event: Event) {
            self.0.fetch_or(event == Event::ANYTHING, SeqCst);
        }
    }
    static FLUSHED: Flushed = Flushed(AtomicBool::new(false));
    isolated(|| {
        let original = divert_madvise();
        MONITOR.start().unwrap();
        overwrite(&original);
        let _subscription = subscribe_inline(AddrRange::ALL, &FLUSHED).unwrap();
        let check = |watched: Result<(), monitor_core::Unwatchable>| {
            assert!(FLUSHED.0.load(SeqCst));
            if let Err(why) = watched {
                assert!(why.is_stopped() && miss().is_err());
                MONITOR.start().unwrap();
            }
            miss().unwrap();
            assert_discard_is_heard();
        };
        assert!(with_each_allocation_failing(miss, check) > 10);
    });
}

fn assert_refuses(reason: &str) {
    let check = |started: Result<(), Refusal>| {
        let refusal = started.unwrap_err();
        assert!(refusal.to_string().contains(reason) || blames_memory(&refusal), "{refusal}");
        assert!(miss().unwrap_err().is_stopped());
    };
    assert!(with_each_allocation_failing(|| MONITOR.start(), check) > 20);
}

#[test]
fn a_failed_self_test_is_still_a_refusal() {
    isolated(|| {
        silence_madvise();
        assert_refuses("a call to madvise was not heard");
    });
}

#[test]
fn a_failing_swap_is_still_a_refusal() {
    isolated(|| {
        testkit::deny(libc::SYS_mremap, libc::EPERM);
        assert_refuses("a security policy forbids changing code");
    });
}
