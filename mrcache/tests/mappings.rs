//! What the default settings make of each kind of mapping.
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own mappings")]

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
use mrcache::{Access, AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use testkit::{Pages, isolated, let_the_clock_tick};

const LEN: usize = 4 << 16;

/// Each registration has the next number.
#[derive(Default)]
struct Numbering(AtomicU64);

impl Registrar for Numbering {
    type Key = u64;

    fn register(&self, _: &Request) -> Result<u64, RegistrarError> {
        Ok(self.0.fetch_add(1, Relaxed))
    }

    fn deregister(&self, _: u64) -> Result<(), RegistrarError> {
        Ok(())
    }
}

fn open(options: &str) -> Cache<Numbering> {
    let config = Config::default().with_max_bytes(usize::MAX).with_options(options).unwrap();
    Cache::new(Numbering::default(), config).unwrap()
}

/// The key that serves `range`, or why that is not cached.
fn key(cache: &Cache<Numbering>, range: AddrRange) -> Result<u64, String> {
    let handle = cache.acquire_addr(range.start(), range.len(), Access::LOCAL_WRITE).unwrap();
    handle.uncached().map_or(Ok(*handle.key()), |why| Err(why.to_string()))
}

/// The key of the entry for `range`, which the second request must hit.
#[track_caller]
fn cached(cache: &Cache<Numbering>, range: AddrRange) -> u64 {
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
    let_the_clock_tick();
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
fn two_changes_within_one_tick_both_show() {
    unprivileged(|| {
        let (cache, file) = (open(""), memory_file());
        let (range, mut last) = (map(MAP_SHARED, Some(&file)), None);
        for _ in 0..1000 {
            file.set_len(0).and_then(|()| file.set_len(LEN as u64)).unwrap();
            let now = key(&cache, range).ok();
            assert!(now.is_none() || now != last);
            last = now;
        }
    });
}

#[test]
fn a_file_is_found_by_its_path_and_the_programs_locks_on_it_are_kept() {
    unprivileged(|| {
        let path = format!("/dev/shm/mrcache-test-{}", std::process::id());
        let create =
            || File::options().read(true).write(true).create(true).truncate(false).open(&path);
        refill(&create().unwrap());
        let (cache, range) = (open(""), map(MAP_SHARED, Some(&create().unwrap())));
        let first = cached(&cache, range);
        let file = create().unwrap();
        std::fs::remove_file(&path).unwrap();
        refill(&file);
        assert_ne!(cached(&cache, range), first);

        let lock = || unsafe { libc::lockf(file.as_raw_fd(), libc::F_TLOCK, 0) };
        assert_eq!(lock(), 0);
        drop(cache);
        testkit::in_fork(|| assert_eq!(lock(), -1));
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
fn a_file_is_let_go_with_the_last_of_its_mapping_or_with_the_cache() {
    unprivileged(|| {
        let (cache, file) = (open(""), memory_file());
        let (range, before) = (map(MAP_SHARED, Some(&file)), descriptors());
        let first = cached(&cache, quarter(range, 1));
        [0, 3, 2].into_iter().for_each(|index| unmap(quarter(range, index)));
        assert_eq!((key(&cache, quarter(range, 1)), descriptors()), (Ok(first), before + 1));
        unmap(quarter(range, 1));
        assert_eq!(descriptors(), before);
        cached(&cache, map(MAP_SHARED, Some(&file)));
        drop(cache);
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_descriptor_that_the_program_has_taken_over_is_neither_believed_nor_closed() {
    unprivileged(|| {
        let (cache, file) = (open(""), memory_file());
        let next = File::open("/dev/null").unwrap().as_raw_fd();
        let range = map(MAP_SHARED, Some(&file));
        let first = cached(&cache, range);
        let is_path = |fd: &i32| unsafe { libc::fcntl(*fd, libc::F_GETFL) } == libc::O_PATH;
        let taken = (next..next + 4).find(is_path).unwrap();
        assert_eq!(unsafe { libc::dup2(libc::STDIN_FILENO, taken) }, taken);
        assert_ne!(cached(&cache, range), first);
        drop(cache);
        assert_ne!(unsafe { libc::fcntl(taken, libc::F_GETFL) }, -1);
    });
}

#[test]
fn the_program_keeps_half_of_its_descriptors() {
    unprivileged(|| {
        let (cache, file) = (open(""), memory_file());
        let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let refusal = (0..64).find_map(|_| key(&cache, map(MAP_SHARED, Some(&file))).err());
        assert!(refusal.unwrap().contains("no more descriptors") && descriptors() <= 33);
    });
}

#[test]
fn what_cannot_be_checked_is_uncached_until_the_user_vouches_for_it() {
    unprivileged(|| {
        let segment = unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
            let addr = libc::shmat(id, std::ptr::null(), 0);
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            AddrRange::saturating(addr as usize, LEN)
        };
        let (wary, trusting) = (open(""), open("trust_files=on"));
        let closed = map(MAP_SHARED, Some(&memory_file()));
        for range in [map(MAP_SHARED, None), closed, segment] {
            assert_uncached(&wary, range, "`trust_files=on`");
            cached(&trusting, range);
        }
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

            // Any process can map a TCP socket, which is neither memory nor a file.
            let socket =
                unsafe { File::from_raw_fd(libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0)) };
            assert_uncached(&cache, map_at(0, PROT_READ, MAP_SHARED, Some(&socket)), "a device's");
        }
    });
}

#[test]
fn anonymous_memory_that_takes_another_mappings_place_is_cached_and_the_reverse_is_not() {
    unprivileged(|| {
        let (cache, range) = (open(""), map(MAP_PRIVATE, None));
        for _ in 0..2 {
            cached(&cache, range);
            map_at(range.start(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, None);
            assert_uncached(&cache, range, "`trust_files=on`");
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
