//! What goes on working in a watched mapping, and what does not. `docs/monitors.md` lists both.

use crate::memory::{
    DEFAULT_MAP_LIMIT, HUGE_PAGE, advise, anonymous, discard, has_default_map_limit, map_over,
    mappings_in, part, register_elsewhere, remap, system_v, touch, try_map, unmap,
    unmergeable_page,
};
use crate::recorder::{Recorder, monitored};
use crate::refusals::assert_refused;
use libc::{MAP_ANONYMOUS, MAP_HUGETLB, MAP_PRIVATE, MREMAP_MAYMOVE};
use monitor_core::{AddrRange, Cause, Role, page_size};
use monitor_uffd::MONITOR;
use std::fs;
use std::io::{Read, Write};

const MADV_COLLAPSE: libc::c_int = 25;

#[test]
fn system_calls_read_and_write_untouched_pages() {
    monitored(|| {
        let range = anonymous(2);
        MONITOR.watch(range, Role::Sole).unwrap();
        // SAFETY: the pages are ours, and nothing else points into them.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(range.start() as *mut u8, range.len()) };
        let (source, target) = bytes.split_at_mut(page_size());
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&source[..2]).unwrap();
        writer.write_all(b"ok").unwrap();
        reader.read_exact(&mut target[..4]).unwrap();
        assert_eq!(&target[..4], b"\0\0ok");
    });
}

/// Two aligned huge pages' worth of anonymous memory, not yet touched.
pub fn transparent() -> Option<AddrRange> {
    let mode = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    if !mode.is_ok_and(|mode| !mode.contains("[never]")) || page_size() != 4096 {
        testkit::skip("there are no transparent huge pages of 2 MiB");
        return None;
    }
    let start = anonymous(3 * HUGE_PAGE / page_size()).start().next_multiple_of(HUGE_PAGE);
    Some(AddrRange::saturating(start, 2 * HUGE_PAGE))
}

pub fn has_huge_pages() -> bool {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    totals.lines().any(|line| line.starts_with("AnonHugePages:") && !line.ends_with(" 0 kB"))
}

#[test]
fn transparent_huge_pages_are_still_given_and_their_discards_reported() {
    monitored(|| {
        let Some(range) = transparent() else { return };
        advise(range, libc::MADV_HUGEPAGE).unwrap();
        let recorder = Recorder::watching(range);
        testkit::eventually("a huge page is given", || {
            discard(range);
            touch(range);
            has_huge_pages()
        });
        discard(part(range, 3, 1));
        recorder.expect(part(range, 3, 1), Cause::Discarded);
    });
}

#[test]
fn collapsing_fails_only_where_pages_are_missing() {
    monitored(|| {
        let Some(watched) = transparent() else { return };
        MONITOR.watch(watched, Role::Sole).unwrap();
        let [watched, plain] = [watched, transparent().unwrap()].map(|range| part(range, 0, 512));
        for range in [watched, plain] {
            // Where huge pages are the default, the first touch would bring in all the rest.
            advise(range, libc::MADV_NOHUGEPAGE).unwrap();
            touch(part(range, 0, 1));
            advise(range, libc::MADV_HUGEPAGE).unwrap();
        }
        if advise(plain, MADV_COLLAPSE)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
        {
            return testkit::skip("MADV_COLLAPSE needs Linux 6.1");
        }
        testkit::eventually("the plain range collapses", || advise(plain, MADV_COLLAPSE).is_ok());
        assert!(advise(watched, MADV_COLLAPSE).is_err());
        touch(watched);
        testkit::eventually("the full range collapses", || advise(watched, MADV_COLLAPSE).is_ok());
    });
}

#[test]
fn hugetlb_pages_are_watched_from_any_byte() {
    monitored(|| {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | libc::MAP_HUGE_2MB;
        let (Ok(range), Ok(segment)) =
            (try_map(0, HUGE_PAGE, flags, -1), system_v(HUGE_PAGE, libc::SHM_HUGETLB))
        else {
            return testkit::skip(
                "it needs two free huge pages, and leave to use them in System V",
            );
        };
        // Unlike other System V memory, this would register on any kernel.
        assert_refused(segment, Role::Sole, "System V");
        assert_eq!(MONITOR.watch(part(range, 5, 1), Role::Strict), Ok(()));
        let recorder = Recorder::watching(part(range, 5, 1));
        touch(range);
        discard(range);
        recorder.expect(range, Cause::Discarded);
        unmap(range);
        recorder.expect(range, Cause::Unmapped);
    });
}

#[test]
fn a_second_userfaultfd_cannot_have_any_of_a_watched_mapping() {
    monitored(|| {
        let range = anonymous(4);
        MONITOR.watch(part(range, 0, 1), Role::Sole).unwrap();
        let error = register_elsewhere(part(range, 3, 1)).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EBUSY));
    });
}

#[test]
fn a_new_neighbour_does_not_merge_so_growing_both_at_once_fails() {
    monitored(|| {
        let watched = anonymous(4);
        MONITOR.watch(watched, Role::Sole).unwrap();
        let plain = anonymous(4);
        let grow = |range: AddrRange| {
            touch(range);
            touch(map_over(part(range, 2, 2)));
            (mappings_in(range).len(), remap(range, 2 * range.len(), MREMAP_MAYMOVE, 0))
        };
        assert!(matches!(grow(plain), (1, Ok(_))));
        let (mappings, grown) = grow(watched);
        assert_eq!((mappings, grown.unwrap_err().raw_os_error()), (2, Some(libc::EFAULT)));
    });
}

#[test]
fn watches_leave_the_process_room_under_its_limit_of_mappings() {
    monitored(|| {
        if !has_default_map_limit() {
            return;
        }
        let watches = (0..100_000).map(|_| MONITOR.watch(unmergeable_page(), Role::Sole));
        let refusals: Vec<_> = watches.filter_map(Result::err).collect();
        assert!(refusals.iter().all(|refusal| refusal.reason().contains("vm.max_map_count")));
        assert!(100_000 - refusals.len() > DEFAULT_MAP_LIMIT * 3 / 4);
        assert!(mappings_in(AddrRange::ALL).len() < DEFAULT_MAP_LIMIT / 20 * 19);
    });
}
