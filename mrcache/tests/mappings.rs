//! What the default settings make of each kind of mapping.
#![allow(unexpected_cfgs, reason = "`register_monitor!` names a newer target")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own mappings")]

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
use monitor_core::{Allocation, DeviceMonitor, MemoryKind, Monitor, Refusal, Role, Unwatchable};
use mrcache::{Access, AddrRange, Cache};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use test_registrar::Numbering;
use testkit::{Pages, isolated};

const LEN: usize = 4 << 16;

fn open(options: &str) -> Cache<Numbering> {
    test_registrar::open(&format!("max_bytes=inf,{options}"))
}

/// The key that serves `range`, or why that is not cached.
fn key(cache: &Cache<Numbering>, range: AddrRange) -> Result<usize, String> {
    let handle = cache.acquire_addr(range.start(), range.len(), Access::LOCAL_WRITE).unwrap();
    handle.uncached().map_or(Ok(*handle.key()), |why| Err(why.to_string()))
}

/// The key of the entry for `range`, which the second request must hit.
#[track_caller]
fn cached(cache: &Cache<Numbering>, range: AddrRange) -> usize {
    let first = key(cache, range).unwrap();
    assert_eq!(key(cache, range), Ok(first));
    first
}

#[track_caller]
fn assert_uncached(cache: &Cache<Numbering>, range: AddrRange, reason: &str) {
    for _ in 0..2 {
        let why = key(cache, range).unwrap_err();
        assert!(why.contains(reason), "{why}");
    }
}

fn memory_file() -> File {
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"test".as_ptr(), 0)) };
    refill(&file);
    file
}

fn refill(file: &File) {
    file.set_len(0).and_then(|()| file.set_len(LEN as u64)).unwrap();
}

fn map_at(addr: usize, rights: i32, flags: i32, file: Option<&File>) -> AddrRange {
    let (flags, fd) = file.map_or((flags | MAP_ANONYMOUS, -1), |file| (flags, file.as_raw_fd()));
    let addr = unsafe { libc::mmap(addr as _, LEN, rights, flags, fd, 0) };
    assert_ne!(addr, libc::MAP_FAILED);
    AddrRange::saturating(addr as usize, LEN)
}

fn map(flags: i32, file: Option<&File>) -> AddrRange {
    map_at(0, PROT_READ | PROT_WRITE, flags, file)
}

fn unmap(range: AddrRange) {
    assert_eq!(unsafe { libc::munmap(range.start() as _, range.len()) }, 0);
}

fn quarter(range: AddrRange, index: usize) -> AddrRange {
    AddrRange::saturating(range.start() + index * LEN / 4, LEN / 4)
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn second_mappings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_library_gap = |line: &str| line.contains(" ---p ") && line.contains(".so");
    let is_second =
        |line: &&str| line.contains(" ---") && line.contains(" /") && !is_library_gap(line);
    maps.lines().filter(is_second).count()
}

fn segment() -> AddrRange {
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
        let addr = libc::shmat(id, std::ptr::null(), 0);
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        AddrRange::saturating(addr as usize, LEN)
    }
}

/// Any process can map a TCP socket, which is neither memory nor a file.
fn device_mapping() -> AddrRange {
    let socket = unsafe { File::from_raw_fd(libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0)) };
    map_at(0, PROT_READ, MAP_SHARED, Some(&socket))
}

/// Drops shared pages through a mapping that has no entry, so that no event retires one.
fn remove(range: AddrRange) {
    unsafe {
        let other = libc::mremap(range.start() as _, 0, range.len(), libc::MREMAP_MAYMOVE);
        assert_eq!(libc::madvise(other, range.len(), libc::MADV_REMOVE), 0);
    }
}

/// As an ordinary user, who cannot open a mapping's file through `/proc/self/map_files`.
fn unprivileged(body: impl FnOnce()) {
    isolated(|| {
        testkit::drop_privileges(8 << 20);
        body();
    });
}

#[test]
fn a_change_to_a_file_retires_every_entry_on_it_and_no_other() {
    unprivileged(|| {
        let (cache, file, other) = (open(""), memory_file(), memory_file());
        let (shared, private) = (map(MAP_SHARED, Some(&file)), map(MAP_PRIVATE, Some(&file)));
        let ranges =
            [quarter(shared, 0), quarter(shared, 2), private, map(MAP_SHARED, Some(&other))];
        let before = ranges.map(|range| cached(&cache, range));
        refill(&file);
        let is_kept = [0, 1, 2, 3].map(|at| cached(&cache, ranges[at]) == before[at]);
        assert_eq!(is_kept, [false, false, false, true]);
    });
}

#[test]
fn a_request_across_mappings_checks_each_file() {
    unprivileged(|| {
        let (cache, files) = (open(""), [memory_file(), memory_file()]);
        let pages = Pages::new(3 * LEN / testkit::page_size());
        for (at, file) in [0, 2].into_iter().zip(&files) {
            map_at(
                pages.addr + at * LEN,
                PROT_READ | PROT_WRITE,
                MAP_SHARED | MAP_FIXED,
                Some(file),
            );
        }
        let all = AddrRange::saturating(pages.addr, pages.len);
        for file in &files {
            let first = cached(&cache, all);
            refill(file);
            assert_ne!(cached(&cache, all), first);
        }
    });
}

#[test]
fn shared_memory_is_cached_until_another_process_discards_it() {
    unprivileged(|| {
        let (cache, closed) = (open("fork=keep"), map(MAP_SHARED, Some(&memory_file())));
        for range in [map(MAP_SHARED, None), closed, segment()] {
            let first = cached(&cache, range);
            testkit::in_fork(|| unsafe { (range.start() as *mut u8).write_bytes(1, LEN) });
            assert_eq!(cached(&cache, range), first);
            testkit::in_fork(|| remove(quarter(range, 3)));
            assert_eq!(cached(&cache, quarter(range, 0)), first);
            assert_ne!(cached(&cache, range), first);
        }
    });
}

#[test]
fn beside_a_ring_of_io_uring_shared_memory_needs_no_userfaultfd() {
    unprivileged(|| {
        testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
        let (cache, mut parameters) = (open(""), [0_u32; 30]);
        assert!(unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, &raw mut parameters) } >= 0);
        for range in [map(MAP_SHARED, None), segment()] {
            let first = cached(&cache, range);
            remove(range);
            assert_ne!(cached(&cache, range), first);
            map_at(range.start(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, None);
            cached(&cache, quarter(range, 0));
            let (last, flags) = (quarter(range, 3), MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
            unsafe { libc::mmap(last.start() as _, last.len(), PROT_READ, flags, -1, 0) };
            assert_uncached(&cache, quarter(range, 2).hull(last), "io_uring");
        }
    });
}

/// A GPU driver that, once it is in use, says that it has pinned whatever it is asked about.
struct Pinning(AtomicBool);

static PINNING: Pinning = Pinning(AtomicBool::new(false));
monitor_core::register_monitor!(PINNING);

impl Monitor for Pinning {
    fn name(&self) -> &'static str {
        "pinning"
    }

    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new("it watches no host memory"))
    }

    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        Some(self)
    }
}

impl DeviceMonitor for Pinning {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    fn is_in_use(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        Ok(Some(Allocation::new(MemoryKind::PinnedHost, 0, AddrRange::saturating(addr, LEN), 1)))
    }

    fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Ok(())
    }

    fn is_current(&self, _: &Allocation) -> bool {
        true
    }
}

#[test]
fn a_file_that_a_gpu_driver_has_pinned_is_checked_and_the_drivers_own_memory_is_cached() {
    unprivileged(|| {
        PINNING.0.store(true, Relaxed);
        let (cache, file) = (open(""), memory_file());
        let range = map(MAP_SHARED, Some(&file));
        assert_eq!(mrcache::classify(range.start()).unwrap().kind, MemoryKind::PinnedHost);
        let first = cached(&cache, range);
        refill(&file);
        assert_ne!(cached(&cache, range), first);
        cached(&cache, device_mapping());
    });
}

#[test]
fn a_hit_on_a_file_only_reads_the_page_table() {
    unprivileged(|| {
        let (cache, file) = (open("background=off"), memory_file());
        let ranges = [MAP_SHARED, MAP_PRIVATE].map(|sharing| map(sharing, Some(&file)));
        let first = ranges.map(|range| cached(&cache, range));
        for call in [libc::SYS_openat, libc::SYS_mremap, libc::SYS_newfstatat, libc::SYS_fstat] {
            testkit::deny(call, libc::EPERM);
        }
        assert_eq!(ranges.map(|range| cached(&cache, range)), first);
    });
}

#[test]
fn a_merged_entry_is_checked_in_all_of_its_pages() {
    unprivileged(|| {
        let (cache, range) = (open(""), map(MAP_SHARED, None));
        let half = |first| quarter(range, first).hull(quarter(range, first + 1));
        let (_, merged) = (cached(&cache, half(0)), cached(&cache, half(1)));
        assert_eq!(cached(&cache, quarter(range, 0)), merged);
        remove(quarter(range, 0));
        assert_ne!(cached(&cache, quarter(range, 0)), merged);
    });
}

#[test]
fn a_thousand_closed_files_are_cached_on_one_descriptor() {
    unprivileged(|| {
        let (cache, folder) = (open(""), format!("/dev/shm/mrcache-test-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        let (before, mut options) = (descriptors(), File::options());
        let mut map_new = |number: usize| {
            let file =
                options.read(true).write(true).create(true).open(format!("{folder}/{number}"));
            refill(file.as_ref().unwrap());
            let range = map([MAP_SHARED, MAP_PRIVATE][number % 2], file.ok().as_ref());
            AddrRange::saturating(range.start(), 1)
        };
        let ranges: Vec<_> = (0..1000).map(&mut map_new).collect();
        let keys = || ranges.iter().map(|&range| key(&cache, range)).collect::<Vec<_>>();
        let first = keys();
        std::fs::remove_dir_all(&folder).unwrap();
        assert!(first.iter().all(Result::is_ok) && keys() == first);
        assert_eq!(descriptors(), before + 1);
    });
}

#[test]
fn a_file_is_let_go_with_its_entries() {
    unprivileged(|| {
        let (cache, range) = (open(""), map(MAP_SHARED, Some(&memory_file())));
        let first = [1, 3].map(|index| cached(&cache, quarter(range, index)));
        [2, 3].into_iter().for_each(|index| unmap(quarter(range, index)));
        testkit::eventually("one second mapping is left", || second_mappings() == 1);
        assert_eq!(key(&cache, quarter(range, 1)), Ok(first[0]));
        drop(cache);
        assert_eq!(second_mappings(), 0);
    });
}

#[test]
fn idle_entries_give_their_second_mappings_up_to_a_new_one() {
    unprivileged(|| {
        let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let (most, page) = (limit.trim().parse::<usize>().unwrap() / 4, testkit::page_size());
        if most > 1 << 18 {
            return testkit::skip("vm.max_map_count is too high to reach");
        }
        let (cache, len, flags) = (open("max_entries=1000000"), (most + 10) * page, MAP_SHARED);
        let file = memory_file();
        file.set_len(len as u64).unwrap();
        let pool = unsafe { libc::mmap(0 as _, len, PROT_READ, flags, file.as_raw_fd(), 0) };
        for offset in (0..len).step_by(page) {
            key(&cache, AddrRange::saturating(pool as usize + offset, page)).unwrap();
        }
        assert!(second_mappings() <= most);
    });
}

#[test]
fn what_cannot_be_checked_is_uncached_until_the_user_vouches_for_it() {
    unprivileged(|| {
        let (wary, trusting) = (open(""), open("trust_files=on"));
        let closed = map(MAP_PRIVATE, Some(&memory_file()));
        assert_uncached(&wary, closed, "descriptor that stays open, or set `trust_files=on`");
        for range in [closed, map(MAP_SHARED, None), segment()] {
            cached(&trusting, range);
        }
        assert_eq!(second_mappings(), 0);
    });
}

#[test]
fn the_data_of_the_program_and_its_libraries_needs_no_check() {
    static DATA: AtomicU64 = AtomicU64::new(1);
    unprivileged(|| {
        let cache = open("");
        let in_libc = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"optind".as_ptr()) };
        for addr in [DATA.as_ptr() as usize, in_libc as usize] {
            cached(&cache, AddrRange::saturating(addr, 4));
        }
        assert_eq!(second_mappings(), 0);
    });
}

#[test]
fn what_a_device_may_own_is_uncached_whatever_the_user_vouches_for() {
    isolated(|| {
        let hole = AddrRange::saturating(1 << 36, LEN);
        for cache in [open(""), open("trust_files=on")] {
            assert_uncached(&cache, hole, "device");
            let range = map_at(0, PROT_NONE, MAP_PRIVATE, None);
            assert_uncached(&cache, range, "cargo feature `cuda`");
            let rights = PROT_READ | PROT_WRITE;
            assert_eq!(unsafe { libc::mprotect(range.start() as _, LEN, rights) }, 0);
            cached(&cache, range);
            map_at(range.start(), PROT_NONE, MAP_PRIVATE | MAP_FIXED, None);
            assert_uncached(&cache, range, "cargo feature `cuda`");
            assert_uncached(&cache, device_mapping(), "a device's");
        }
    });
}

#[test]
fn memory_that_takes_another_kinds_place_gets_the_check_of_its_own_kind() {
    unprivileged(|| {
        let (cache, range) = (open(""), map(MAP_PRIVATE, None));
        for _ in 0..2 {
            cached(&cache, range);
            testkit::eventually("no second mapping is left", || second_mappings() == 0);
            map_at(range.start(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, None);
            let first = cached(&cache, range);
            remove(range);
            assert_ne!(cached(&cache, range), first);
            map_at(range.start(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, None);
        }
    });
}

#[test]
fn a_miss_on_newly_mapped_memory_does_not_ask_the_kernel() {
    isolated(|| {
        let (cache, range) = (open(""), map(MAP_PRIVATE, None));
        cached(&cache, range);
        testkit::deny(libc::SYS_openat, libc::EPERM);
        unmap(range);
        cached(
            &cache,
            map_at(range.start(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, None),
        );
    });
}

#[test]
fn loading_a_library_that_makes_no_system_call_retires_nothing() {
    isolated(|| {
        let (cache, range) = (open(""), map(MAP_PRIVATE, None));
        let first = cached(&cache, range);
        assert!(
            unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) }
                .is_null()
        );
        assert!(!unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) }.is_null());
        assert_eq!(key(&cache, range), Ok(first));
    });
}

#[test]
fn without_the_hooks_a_mapping_that_came_unheard_does_not_pass_for_the_old_one() {
    isolated(|| {
        testkit::deny_with_bits(libc::SYS_mprotect, 2, libc::PROT_EXEC as u32, libc::EPERM);
        let (cache, range) = (open(""), map(MAP_PRIVATE, None));
        if let Err(why) = key(&cache, range) {
            return testkit::skip(&why);
        }
        // The range now has three mappings, about which the kernel answers one at a time.
        unsafe { libc::madvise(quarter(range, 1).start() as _, LEN / 4, libc::MADV_DONTFORK) };
        cached(&cache, range);
        cache.flush().unwrap();

        let first = cached(&cache, quarter(range, 3));
        unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
            libc::shmdt(libc::shmat(id, range.start() as _, libc::SHM_REMAP));
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        }
        map_at(range.start(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, None);
        cached(&cache, quarter(range, 0));
        assert_ne!(cached(&cache, quarter(range, 3)), first);
    });
}
