//! What the monitor will not promise, and the reasons that it gives.

use crate::memory::{anonymous, mappings_in, memfd, part, register_elsewhere, system_v, unmap};
use crate::recorder::{Recorder, monitored};
use monitor_core::{AddrRange, Cause, Role, page_size};
use monitor_uffd::MONITOR;
use testkit::{deny, deny_with_bits};

const ROLES: [Role; 3] = [Role::Backup, Role::Sole, Role::Strict];

#[track_caller]
pub fn assert_refused(range: AddrRange, role: Role, reason: &str) {
    let refusal = MONITOR.watch(range, role).unwrap_err();
    assert!(refusal.reason().contains(reason) && !refusal.is_stopped(), "{refusal:?}");
}

fn judges_each_kind_of_memory() {
    let holed = anonymous(5);
    let (system_v, foreign) = (system_v(page_size(), 0).unwrap(), anonymous(2));
    register_elsewhere(foreign).unwrap();
    unmap(part(holed, 2, 1));
    for role in ROLES {
        for (first, pages) in [(0, 5), (2, 1), (2, 2), (1, 2)] {
            assert_refused(part(holed, first, pages), role, "not mapped");
        }
        assert_refused(AddrRange::saturating(usize::MAX / 2, usize::MAX), role, "not mapped");
        assert_refused(system_v, role, "System V");
        assert_refused(foreign, role, "another userfaultfd");
        assert_eq!(MONITOR.watch(part(holed, 3, 2), role), Ok(()));
    }
    for flags in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
        let file = memfd(2, flags);
        assert_refused(file, Role::Strict, "file-backed or shared");
        assert_eq!(MONITOR.watch(file, Role::Sole), Ok(()));
    }

    let range = anonymous(8);
    let recorder = Recorder::watching(AddrRange::saturating(part(range, 3, 1).start() + 1, 1));
    assert_eq!(mappings_in(range), [range], "the mapping was split");
    unmap(range);
    recorder.expect(range, Cause::Unmapped);
}

#[test]
fn memory_that_it_cannot_see_is_refused() {
    monitored(judges_each_kind_of_memory);
}

#[test]
fn a_kernel_that_answers_no_queries_on_mappings_gives_the_same_verdicts() {
    monitored(|| {
        // Of the requests that the monitor makes, only `PROCMAP_QUERY` has this bit of its type.
        deny_with_bits(libc::SYS_ioctl, 1, 0x4000, libc::ENOTTY);
        judges_each_kind_of_memory();
    });
}

#[test]
fn nothing_is_promised_before_the_start() {
    testkit::isolated(|| {
        assert_refused(anonymous(1), Role::Sole, "not been started");
        assert!(!MONITOR.settle(Role::Sole));
    });
}

#[test]
fn a_denied_call_refuses_the_start_and_leaves_nothing_behind() {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    monitored(|| {
        for (call, errno, advice) in [
            (libc::SYS_userfaultfd, libc::EPERM, "seccomp profile"),
            (libc::SYS_userfaultfd, libc::ENOSYS, "CONFIG_USERFAULTFD"),
            (libc::SYS_ioctl, libc::EINVAL, "write-protect mode"),
            (libc::SYS_close_range, libc::ENOSYS, "close_range"),
            (libc::SYS_ppoll, libc::EPERM, "ppoll"),
        ] {
            testkit::in_fork(|| {
                let descriptors = count("/proc/self/fd");
                deny(call, errno);
                let refusal = MONITOR.start().unwrap_err().to_string();
                assert!(refusal.contains(advice), "{refusal}");
                assert_eq!(count("/proc/self/fd"), descriptors);
                testkit::eventually("one thread is left", || count("/proc/self/task") == 1);
            });
        }
    });
}

#[test]
fn a_kernel_with_a_racy_flag_is_only_a_backup() {
    testkit::isolated(|| {
        const UNAME26: libc::c_ulong = 0x0002_0000;
        // SAFETY: this only makes `uname` report version 2.6.
        if unsafe { libc::personality(UNAME26) } < 0 || MONITOR.start().is_err() {
            return testkit::skip("it needs userfaultfd, and leave to change the personality");
        }
        assert_eq!(MONITOR.watch(anonymous(1), Role::Backup), Ok(()));
        assert_refused(anonymous(1), Role::Sole, "before Linux 5.15");
        assert_refused(anonymous(1), Role::Strict, "before Linux 5.15");
    });
}
