//! Watches that end early, because the hooks announce a `munmap`.

use crate::memory::{anonymous, discard, part, register_elsewhere, unmap};
use crate::recorder::{Recorder, monitored};
use crate::refusals::assert_refused;
use monitor_core::support::before_munmap;
use monitor_core::{Cause, Role};
use monitor_uffd::MONITOR;

#[test]
fn an_announced_unmap_sends_no_event_and_the_rest_stays_watched() {
    monitored(|| {
        let range = anonymous(4);
        let recorder = Recorder::watching(range);
        before_munmap(part(range, 0, 2));
        unmap(part(range, 0, 2));
        assert_eq!(recorder.take(), []);
        discard(part(range, 2, 1));
        recorder.expect(part(range, 2, 1), Cause::Discarded);
    });
}

#[test]
fn beside_the_hooks_a_watch_adds_no_event_to_a_munmap() {
    monitored(|| {
        let hooks = mrcache::available_monitors().find(|monitor| monitor.name() == "memhooks");
        if let Err(refusal) = hooks.unwrap().start() {
            return testkit::skip(&refusal.to_string());
        }
        // Of these two only the first is short enough to be spared the kernel's event.
        let [short, long] = [4, 4096].map(|pages| {
            let range = anonymous(pages);
            let recorder = Recorder::watching(range);
            unmap(range);
            recorder.take().iter().filter(|event| event.cause() == Cause::Unmapped).count()
        });
        assert!(short > 0 && long == short + 1, "{short} and {long} events");
    });
}

#[test]
fn after_an_unmap_that_failed_the_next_watch_holds() {
    monitored(|| {
        let range = anonymous(4);
        MONITOR.watch(range, Role::Sole).unwrap();
        before_munmap(range);
        let recorder = Recorder::watching(range);
        discard(range);
        recorder.expect(range, Cause::Discarded);
    });
}

#[test]
fn another_userfaultfd_keeps_its_mapping_and_the_caller_its_errno() {
    monitored(|| {
        let range = anonymous(4);
        register_elsewhere(part(range, 2, 2)).unwrap();
        MONITOR.watch(part(range, 0, 2), Role::Sole).unwrap();
        // SAFETY: `errno` is this thread's own.
        unsafe { *libc::__errno_location() = libc::EDOM };
        before_munmap(range);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EDOM));
        assert_refused(part(range, 2, 2), Role::Sole, "another userfaultfd");
    });
}

#[test]
fn a_child_does_not_end_its_parents_watches() {
    monitored(|| {
        let range = anonymous(1);
        let recorder = Recorder::watching(range);
        testkit::in_fork(|| before_munmap(range));
        unmap(range);
        recorder.expect(range, Cause::Unmapped);
    });
}
