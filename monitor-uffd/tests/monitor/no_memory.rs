//! Each heap allocation fails in turn.

use crate::memory::{anonymous, unmap};
use crate::recorder::{Recorder, monitored};
use monitor_core::{Cause, Refusal, Role};
use monitor_uffd::MONITOR;
use testkit::{FailingHeap, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

#[test]
fn a_start_is_refused_and_the_next_works_and_a_watch_needs_no_memory() {
    monitored(|| {
        let range = anonymous(1);
        let attempt = || {
            MONITOR.start().map(|()| (MONITOR.watch(range, Role::Sole), MONITOR.settle(Role::Sole)))
        };
        let count = with_each_allocation_failing(attempt, |outcome| {
            match outcome {
                Ok(watched) => assert_eq!(watched, (Ok(()), true)),
                Err(why) => assert!(why.to_string().contains("memory"), "{why}"),
            }
            MONITOR.start().unwrap();
            let recorder = Recorder::watching(range);
            unmap(range);
            recorder.expect(range, Cause::Unmapped);
        });
        assert_eq!(count, 3, "the monitor's state, its thread's, and a child's way to it");
    });
}

#[test]
fn a_denied_call_is_a_refusal_even_so() {
    monitored(|| {
        testkit::deny(libc::SYS_close_range, libc::ENOSYS);
        let check = |started: Result<(), Refusal>| {
            let why = started.unwrap_err().to_string();
            assert!(why.contains("memory") || why.contains("close_range"), "{why}");
        };
        assert!(with_each_allocation_failing(|| MONITOR.start(), check) > 2);
    });
}
