//! Every loss of pages shows, and nothing else does, for an ordinary user and each kind of memory.
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own mappings")]

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
use monitor_core::{AddrRange, page_size};
use monitor_files::{Obstacle, SecondMapping};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use testkit::{in_fork, isolated};

const HUGE: usize = 2 << 20;

/// Runs `body` as an ordinary user: once as it is, and once without what Linux 5.10 lacks.
fn on_new_and_old_kernels(body: impl Fn()) {
    isolated(|| {
        testkit::drop_privileges(8 << 20);
        in_fork(&body);
        testkit::deny(libc::SYS_ioctl, libc::ENOTTY);
        // Of the advice in use, only `MADV_POPULATE_READ` has this bit.
        testkit::deny_with_bits(libc::SYS_madvise, 2, 4, libc::EINVAL);
        body();
    });
}

fn memory_file(len: usize, flags: u32) -> File {
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"test".as_ptr(), flags)) };
    file.set_len(len as u64).unwrap();
    file
}

fn map_at(addr: usize, len: usize, flags: i32, file: Option<&File>) -> AddrRange {
    let (flags, fd) = file.map_or((flags | MAP_ANONYMOUS, -1), |file| (flags, file.as_raw_fd()));
    let addr = unsafe { libc::mmap(addr as _, len, PROT_READ | PROT_WRITE, flags, fd, 0) };
    assert_ne!(addr, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    AddrRange::saturating(addr as usize, len)
}

fn map(len: usize, flags: i32, file: Option<&File>) -> AddrRange {
    map_at(0, len, flags, file)
}

fn segment(len: usize, flags: i32) -> AddrRange {
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600 | flags);
        let addr = libc::shmat(id, std::ptr::null(), 0);
        assert_eq!(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()), 0);
        AddrRange::saturating(addr as usize, len)
    }
}

fn halves(range: AddrRange) -> [AddrRange; 2] {
    [0, 1].map(|at| AddrRange::saturating(range.start() + at * range.len() / 2, range.len() / 2))
}

fn store(range: AddrRange) {
    unsafe { (range.start() as *mut u8).write_bytes(1, range.len()) };
}

fn advise(range: AddrRange, advice: i32) {
    assert_eq!(unsafe { libc::madvise(range.start() as _, range.len(), advice) }, 0);
}

fn remove_upper_half(range: AddrRange) {
    advise(halves(range)[1], libc::MADV_REMOVE);
}

/// `lose` drops the upper half of `range` in another process, and new pages then take its place.
#[track_caller]
fn assert_shows(range: AddrRange, lose: impl FnOnce(AddrRange)) {
    let (all, [lower, upper]) = (SecondMapping::new(range).unwrap(), halves(range));
    let last_byte = AddrRange::saturating(range.end() - 1, 1);
    let end = SecondMapping::new(last_byte).unwrap();
    store(range);
    in_fork(|| store(upper));
    assert!(all.is_intact(range) && end.is_intact(last_byte));
    in_fork(|| lose(range));
    store(range);
    let later = SecondMapping::new(range).unwrap();
    assert!(!all.is_intact(range) && !all.is_intact(upper) && !end.is_intact(last_byte));
    assert!(all.is_intact(lower) && later.is_intact(range));
}

fn cut_in_half(file: &File) -> impl FnOnce(AddrRange) {
    |range| [range.len() / 2, range.len()].into_iter().for_each(|n| file.set_len(n as u64).unwrap())
}

fn mappings() -> String {
    fs::read_to_string("/proc/self/maps").unwrap()
}

#[test]
fn shared_memory_needs_no_name_and_no_descriptor() {
    on_new_and_old_kernels(|| {
        for len in [2 * page_size(), 6 << 20] {
            let closed = map(len, MAP_SHARED, Some(&memory_file(len, 0)));
            for range in [map(len, MAP_SHARED, None), segment(len, 0), closed] {
                assert_shows(range, remove_upper_half);
            }
        }
    });
}

#[test]
fn a_private_mapping_needs_a_descriptor() {
    on_new_and_old_kernels(|| {
        let (len, file) = (4 * page_size(), memory_file(4 * page_size(), 0));
        let range = map(len, MAP_PRIVATE, Some(&file));
        assert_shows(range, cut_in_half(&file));
        drop(file);
        assert_eq!(SecondMapping::new(range).unwrap_err(), Obstacle::NoDescriptor);
    });
}

#[test]
fn a_long_path_does_too_and_the_programs_locks_on_it_are_kept() {
    on_new_and_old_kernels(|| {
        let top = format!("/dev/shm/monitor-files-{}", std::process::id());
        let folder = format!("{top}/{0}/{0}/{0}", "n".repeat(200));
        fs::create_dir_all(&folder).unwrap();
        let (path, len) = (format!("{folder}/a\nb"), 4 * page_size());
        fs::write(&path, vec![0; len]).unwrap();
        let range = map(len, MAP_PRIVATE, Some(&File::open(&path).unwrap()));
        // It cannot be mapped through this descriptor.
        let file = File::options().write(true).open(&path).unwrap();
        let lock = || unsafe { libc::lockf(file.as_raw_fd(), libc::F_TLOCK, 0) };
        assert_eq!(lock(), 0);
        assert_shows(range, cut_in_half(&file));
        in_fork(|| assert_eq!(lock(), -1));
        fs::remove_dir_all(top).unwrap();
    });
}

/// The kinds take turns, because a machine has few huge pages.
#[test]
fn hugetlb_pages_need_a_descriptor_or_a_segment() {
    let free = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    if free.ok().and_then(|text| text.trim().parse().ok()) < Some(4) {
        return testkit::skip("it needs four free hugetlb pages of 2 MiB");
    }
    let unmap = |it: AddrRange| assert_eq!(unsafe { libc::munmap(it.start() as _, it.len()) }, 0);
    isolated(|| {
        // Only a privileged group may make such a segment, but anyone may use it.
        let is_root = unsafe { libc::geteuid() } == 0;
        let id = is_root.then(|| unsafe {
            libc::shmget(libc::IPC_PRIVATE, 2 * HUGE - 1, 0o666 | libc::SHM_HUGETLB)
        });
        let attached = id.map(|id| unsafe {
            let addr = libc::shmat(id, std::ptr::null(), 0);
            assert_eq!(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()), 0);
            AddrRange::saturating(addr as usize, 2 * HUGE)
        });
        testkit::drop_privileges(8 << 20);
        if let Some(range) = attached {
            assert_shows(range, remove_upper_half);
            unmap(range);
        }

        let file = memory_file(2 * HUGE, libc::MFD_HUGETLB);
        let private = map(2 * HUGE, MAP_PRIVATE | libc::MAP_NORESERVE, Some(&file));
        assert_eq!(SecondMapping::new(private).unwrap_err(), Obstacle::PrivateHugePages);
        unmap(private);
        let range = map(2 * HUGE, MAP_SHARED, Some(&file));
        assert_shows(range, remove_upper_half);
        drop(file);
        assert_eq!(SecondMapping::new(range).unwrap_err(), Obstacle::NoDescriptor);
        unmap(range);

        // A request may run on from one file into the next.
        let start = map(3 * HUGE, MAP_PRIVATE, None).start().next_multiple_of(HUGE);
        let files = [0, 1].map(|_| memory_file(HUGE, libc::MFD_HUGETLB));
        for (at, file) in files.iter().enumerate() {
            map_at(start + at * HUGE, HUGE, MAP_SHARED | MAP_FIXED, Some(file));
        }
        let both = AddrRange::saturating(start, 2 * HUGE);
        if mrcache_process::kernel_version() >= Some((5, 16)) {
            assert_shows(both, remove_upper_half);
        } else {
            assert_eq!(SecondMapping::new(both).unwrap_err(), Obstacle::AcrossHugePages);
        }
    });
}

#[test]
fn a_range_may_span_several_kinds_and_leaves_no_mapping_behind() {
    on_new_and_old_kernels(|| {
        let len = 4 * page_size();
        let (all, files) = (map(4 * len, MAP_PRIVATE, None), [0, 1].map(|_| memory_file(len, 0)));
        let part = |at| AddrRange::saturating(all.start() + at * len, len);
        map_at(part(0).start(), len, MAP_SHARED | MAP_FIXED, Some(&files[0]));
        map_at(part(2).start(), len, MAP_PRIVATE | MAP_FIXED, Some(&files[1]));
        map_at(part(3).start(), len, MAP_SHARED | MAP_FIXED, None);
        advise(halves(part(3))[0], libc::MADV_DONTFORK);
        let inaccessible = || mappings().lines().filter(|line| line.contains(" ---")).count();
        drop(SecondMapping::new(all)); // A stack that glibc keeps for reuse has a guard.
        let before = inaccessible();

        let second = SecondMapping::new(all).unwrap();
        let intact = || [0, 1, 2, 3].map(|at| second.is_intact(part(at)));
        store(all);
        assert!(second.is_intact(all));
        files[1].set_len(0).unwrap();
        assert_eq!(intact(), [true, true, false, true]);
        remove_upper_half(part(3));
        assert_eq!(intact(), [true, true, false, false]);
        files[0].set_len(0).unwrap();
        assert_eq!(intact(), [false, true, false, false]);
        drop(second);
        assert_eq!(inaccessible(), before);
    });
}

#[test]
fn what_has_no_pages_to_map_is_refused() {
    on_new_and_old_kernels(|| {
        let (len, why) = (2 * page_size(), |range| SecondMapping::new(range).unwrap_err());
        let beyond_its_file = map(len, MAP_SHARED, Some(&memory_file(page_size(), 0)));
        let forbidden = map(len, MAP_SHARED, None);
        unsafe { libc::mprotect(forbidden.start() as _, len, PROT_NONE) };
        for range in [beyond_its_file, forbidden, AddrRange::saturating(1 << 36, len)] {
            assert_eq!(why(range), Obstacle::NoPages);
        }
        let socket = unsafe { libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0) };
        let addr = unsafe { libc::mmap(0 as _, len, PROT_READ, MAP_SHARED, socket, 0) };
        assert_eq!(why(AddrRange::saturating(addr as usize, len)), Obstacle::Device);
    });
}

#[test]
fn a_locked_mapping_does_not_count_twice_against_the_lock_limit() {
    on_new_and_old_kernels(|| {
        let range = map(3 << 20, MAP_SHARED | libc::MAP_LOCKED, None);
        let seconds = [0; 4].map(|_| SecondMapping::new(range).unwrap());
        assert!(seconds.iter().all(|second| second.is_intact(range)));
    });
}

#[test]
fn a_forked_child_inherits_none_and_unmaps_nothing_of_its_own() {
    on_new_and_old_kernels(|| {
        let range = map(2 * page_size(), MAP_SHARED, None);
        let mut second = SecondMapping::new(range).ok();
        let start_of_second = || {
            let line = mappings().lines().find(|line| line.contains(" ---s "))?.to_owned();
            usize::from_str_radix(line.split('-').next()?, 16).ok()
        };
        let start = start_of_second().unwrap();
        in_fork(|| {
            assert_eq!(start_of_second(), None);
            let reused = map_at(start, range.len(), MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE, None);
            store(reused);
            assert_shows(range, remove_upper_half);
            assert!(!second.take().unwrap().is_intact(range));
            store(reused);
        });
        assert!(second.unwrap().is_intact(halves(range)[0]));
    });
}

#[test]
fn a_descriptor_that_the_program_has_taken_over_is_neither_believed_nor_closed() {
    on_new_and_old_kernels(|| {
        let range = map(2 * page_size(), MAP_SHARED, None);
        let second = SecondMapping::new(range).unwrap();
        let is_pagemap = |fd: &i32| {
            fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|it| it.ends_with("pagemap"))
        };
        let (taken, other) = ((3..64).find(is_pagemap).unwrap(), File::open("/dev/zero").unwrap());
        assert_eq!(unsafe { libc::dup2(other.as_raw_fd(), taken) }, taken);
        assert!(!second.is_intact(range));
        assert_shows(range, remove_upper_half);
        assert_eq!(fs::read_link(format!("/proc/self/fd/{taken}")).unwrap(), *"/dev/zero");
    });
}

#[test]
fn the_program_keeps_three_quarters_of_its_mappings() {
    isolated(|| {
        let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let most = limit.trim().parse::<usize>().unwrap() / 4;
        if most > 1 << 20 {
            return testkit::skip("vm.max_map_count is too high to reach");
        }
        let page = map(page_size(), MAP_SHARED, None);
        let make = || SecondMapping::of_shared(page);
        let mut all: Vec<_> = (0..most).map(|_| make().unwrap()).collect();
        assert_eq!(make().unwrap_err(), Obstacle::TooMany);
        all.pop();
        assert!(make().is_ok());
    });
}

#[test]
fn a_call_that_is_denied_never_hides_a_loss() {
    let calls = [
        &[libc::SYS_clone, libc::SYS_clone3][..],
        &[libc::SYS_close_range, libc::SYS_unshare],
        &[libc::SYS_fstat, libc::SYS_newfstatat, libc::SYS_statx],
        &[libc::SYS_ioctl],
        &[libc::SYS_ioctl, libc::SYS_pread64],
        &[libc::SYS_madvise],
        &[libc::SYS_mmap],
        &[libc::SYS_mprotect],
        &[libc::SYS_mremap],
        &[libc::SYS_openat],
    ];
    isolated(|| {
        let try_without = |calls: &[libc::c_long]| {
            let file = memory_file(page_size(), 0);
            let ranges = [MAP_SHARED, MAP_PRIVATE].map(|it| map(page_size(), it, Some(&file)));
            let earlier = ranges.map(|range| SecondMapping::new(range).ok());
            assert!(earlier.iter().all(Option::is_some));
            calls.iter().for_each(|&call| testkit::deny(call, libc::EPERM));
            let later = ranges.map(|range| SecondMapping::new(range).ok());
            file.set_len(0).and_then(|()| file.set_len(page_size() as u64)).unwrap();
            for (second, range) in earlier.into_iter().chain(later).zip(ranges.into_iter().cycle())
            {
                store(range);
                assert!(!second.is_some_and(|it| it.is_intact(range)), "without {calls:?}");
            }
        };
        calls.into_iter().for_each(|calls| in_fork(|| try_without(calls)));
    });
}
