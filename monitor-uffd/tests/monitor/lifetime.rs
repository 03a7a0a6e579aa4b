//! Forks, lost descriptors, filters that come late, and exit.

use crate::memory::{anonymous, discard, register_elsewhere, unmap};
use crate::recorder::{Recorder, monitored};
use monitor_core::{AddrRange, Cause, Role};
use monitor_uffd::MONITOR;
use std::os::fd::RawFd;
use std::{fs, thread};
use testkit::deny;

fn descriptors(target_ends_with: &str) -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/thread-self/fd").unwrap().map(Result::unwrap);
    entries
        .filter(|entry| {
            fs::read_link(entry.path())
                .is_ok_and(|target| target.to_string_lossy().ends_with(target_ends_with))
        })
        .map(|entry| entry.file_name().to_str().unwrap().parse().unwrap())
        .collect()
}

fn userfaultfds() -> Vec<RawFd> {
    descriptors("[userfaultfd]")
}

fn restarts_on_its_own_memory(inherited: AddrRange) {
    assert!(MONITOR.watch(inherited, Role::Sole).is_err());
    MONITOR.start().unwrap();
    assert_eq!(userfaultfds().len(), 1);
    let recorder = Recorder::watching(inherited);
    recorder.take(); // Subscribers that a child inherits are told that anything may have changed.
    unmap(inherited);
    recorder.expect(inherited, Cause::Unmapped);
}

#[test]
fn starting_again_starts_nothing() {
    monitored(|| {
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| MONITOR.start().unwrap()))));
        assert_eq!(userfaultfds().len(), 1);
    });
}

#[test]
fn a_child_closes_what_it_inherits_and_restarts() {
    monitored(|| {
        let range = anonymous(2);
        let recorder = Recorder::watching(range);
        testkit::in_fork(|| {
            assert_eq!((userfaultfds(), descriptors("/maps")), (vec![], vec![]));
            restarts_on_its_own_memory(range);
            testkit::in_fork(|| restarts_on_its_own_memory(anonymous(1)));
        });
        assert_eq!(recorder.take(), []);
        unmap(range);
        recorder.expect(range, Cause::Unmapped);
    });
}

#[test]
fn a_fork_that_skips_the_handlers_is_noticed() {
    monitored(|| {
        // Such a child inherits locks as they are. Here the only other thread is the reader.
        testkit::in_fork(|| {
            MONITOR.start().unwrap();
            let range = anonymous(2);
            MONITOR.watch(range, Role::Sole).unwrap();
            // SAFETY: this is `fork` without libc. The child exits, and the parent waits for it.
            unsafe {
                let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0);
                if child == 0 {
                    let outcome = std::panic::catch_unwind(|| restarts_on_its_own_memory(range));
                    libc::_exit(outcome.is_err().into());
                }
                let mut status = -1;
                libc::waitpid(child as _, &mut status, 0);
                assert_eq!(status, 0);
            }
        });
    });
}

#[test]
fn closing_the_descriptor_loses_no_event_and_stops_the_monitor() {
    monitored(|| {
        let range = anonymous(2);
        let recorder = Recorder::watching(range);
        // SAFETY: the monitor must bear this.
        unsafe { libc::close(userfaultfds()[0]) };
        for _ in 0..3 {
            discard(range);
            recorder.expect(range, Cause::Discarded);
        }
        assert!(!MONITOR.settle(Role::Sole));
        recorder.expect(AddrRange::ALL, Cause::Unknown);
        assert!(MONITOR.watch(range, Role::Backup).unwrap_err().is_stopped());
        assert!(MONITOR.start().unwrap_err().to_string().contains("closed"));
        unmap(range);
    });
}

#[test]
fn another_userfaultfd_under_our_number_is_neither_used_nor_closed() {
    monitored(|| {
        let range = anonymous(2);
        let recorder = Recorder::watching(range);
        let ours = userfaultfds()[0];
        // SAFETY: the monitor must bear this.
        unsafe { libc::dup2(register_elsewhere(anonymous(1)).unwrap(), ours) };
        assert!(MONITOR.watch(anonymous(1), Role::Sole).unwrap_err().is_stopped());
        recorder.expect(AddrRange::ALL, Cause::Unknown);
        testkit::in_fork(|| assert!(userfaultfds().contains(&ours)));
    });
}

#[test]
fn the_reader_holds_none_of_the_programs_descriptors() {
    testkit::isolated(|| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        // SAFETY: the test reads no input. The lowest number is now free.
        unsafe { libc::close(libc::STDIN_FILENO) };
        if let Err(refusal) = MONITOR.start() {
            return testkit::skip(&refusal.to_string());
        }
        assert!(userfaultfds()[0] > libc::STDERR_FILENO);
        drop(writer);
        assert_eq!(std::io::Read::read(&mut reader, &mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_late_filter_on_the_readers_calls_blocks_no_unmap() {
    monitored(|| {
        let range = anonymous(1);
        let recorder = Recorder::watching(range);
        for call in [libc::SYS_ppoll, libc::SYS_read] {
            deny(call, libc::EPERM);
            for _ in 0..3 {
                discard(range);
                recorder.expect(range, Cause::Discarded);
            }
        }
    });
}

#[test]
fn the_process_exits_while_threads_wait_for_the_reader() {
    monitored(|| {
        let range = anonymous(1);
        let recorder = Recorder::watching(range);
        for _ in 0..3 {
            thread::spawn(move || {
                loop {
                    discard(range);
                }
            });
        }
        testkit::eventually("the threads discard", || !recorder.take().is_empty());
    });
}
