//! What each call reports.

use crate::memory::{advise, anonymous, discard, map_over, memfd, part, remap, touch, unmap};
use crate::recorder::{Recorder, monitored};
use libc::{MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
use monitor_core::{Cause, Role, page_size};
use monitor_uffd::MONITOR;

#[test]
fn unmapping_and_mapping_over_report_their_exact_range() {
    monitored(|| {
        let range = anonymous(8);
        let recorder = Recorder::watching(range);
        unmap(part(range, 1, 2));
        recorder.expect(part(range, 1, 2), Cause::Unmapped);
        map_over(part(range, 5, 1));
        recorder.expect(part(range, 5, 1), Cause::Unmapped);
    });
}

#[test]
fn each_discard_is_reported_and_the_watch_stays() {
    monitored(|| {
        let (private, shared) = (anonymous(4), memfd(4, libc::MAP_SHARED));
        for (range, advice) in [
            (private, libc::MADV_DONTNEED),
            (private, libc::MADV_FREE),
            (shared, libc::MADV_DONTNEED),
            (shared, libc::MADV_REMOVE),
        ] {
            let recorder = Recorder::watching(range);
            for page in 0..2 {
                touch(range);
                advise(part(range, page, 1), advice).unwrap();
                recorder.expect(part(range, page, 1), Cause::Discarded);
            }
        }
    });
}

#[test]
fn a_move_reports_its_source_and_its_target() {
    monitored(|| {
        for keep_source in [0, MREMAP_DONTUNMAP] {
            let (source, target) = (anonymous(4), anonymous(4));
            let recorders = [source, target].map(Recorder::watching);
            let flags = MREMAP_MAYMOVE | MREMAP_FIXED | keep_source;
            remap(source, source.len(), flags, target.start()).unwrap();
            recorders[0].expect(source, Cause::Unmapped);
            recorders[1].expect(target, Cause::Unmapped);
        }
    });
}

#[test]
fn shrinking_reports_the_tail() {
    monitored(|| {
        let range = anonymous(4);
        let recorder = Recorder::watching(range);
        remap(range, page_size(), 0, 0).unwrap();
        recorder.expect(part(range, 1, 3), Cause::Unmapped);
    });
}

#[test]
fn harmless_calls_report_nothing() {
    monitored(|| {
        let range = anonymous(4);
        let recorder = Recorder::watching(range);
        touch(range);
        for advice in [libc::MADV_DONTFORK, libc::MADV_DOFORK, libc::MADV_WILLNEED] {
            advise(range, advice).unwrap();
        }
        assert_eq!(recorder.take(), []);
    });
}

#[test]
fn a_range_over_several_mappings_is_watched_in_each() {
    monitored(|| {
        let range = anonymous(9);
        advise(part(range, 3, 3), libc::MADV_DONTFORK).unwrap();
        let recorder = Recorder::watching(part(range, 2, 5));
        for page in [2, 4, 6] {
            discard(part(range, page, 1));
            recorder.expect(part(range, page, 1), Cause::Discarded);
        }
    });
}

#[test]
fn an_ordinary_user_needs_no_privilege() {
    testkit::isolated(|| {
        testkit::drop_privileges(0);
        if let Err(refusal) = MONITOR.start() {
            return testkit::skip(&refusal.to_string());
        }
        let range = anonymous(1);
        let recorder = Recorder::watching(range);
        unmap(range);
        assert!(MONITOR.settle(Role::Strict));
        recorder.expect(range, Cause::Unmapped);
    });
}
