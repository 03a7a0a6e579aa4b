//! Each system call that the library makes is denied in turn, before the cache opens and after.
//! That must end in an error or in uncached service: never in a stale pin, a hang or a crash.
#![cfg(all(feature = "memhooks", feature = "uffd"))]

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, c_long};
use mrcache::{Access, AddrRange, Cache, Config};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use testkit::Pages;
use uring_reg::Uring;

/// Calls that are denied together, and the `errno` that they give.
type Denial = (&'static str, &'static [c_long], i32);

const DENIALS: &[Denial] = &[
    ("brk", &[libc::SYS_brk], libc::ENOMEM),
    ("capget", &[libc::SYS_capget], libc::EPERM),
    ("clone", &[libc::SYS_clone, libc::SYS_clone3], libc::EAGAIN),
    ("close", &[libc::SYS_close], libc::EPERM),
    ("close_range", &[libc::SYS_close_range], libc::ENOSYS),
    ("fcntl", &[libc::SYS_fcntl], libc::EPERM),
    ("fstatfs", &[libc::SYS_fstatfs], libc::EPERM),
    // glibc aborts on any error that a futex cannot give.
    ("futex", &[libc::SYS_futex], libc::EAGAIN),
    ("getrandom", &[libc::SYS_getrandom], libc::ENOSYS),
    ("gettid", &[libc::SYS_gettid], libc::EPERM),
    ("io_uring_register", &[libc::SYS_io_uring_register], libc::EPERM),
    ("ioctl", &[libc::SYS_ioctl], libc::EPERM),
    ("ioctl, as if unknown", &[libc::SYS_ioctl], libc::EINVAL),
    ("lseek", &[libc::SYS_lseek], libc::EPERM),
    ("madvise", &[libc::SYS_madvise], libc::EPERM),
    ("membarrier", &[libc::SYS_membarrier], libc::EPERM),
    ("mmap", &[libc::SYS_mmap], libc::ENOMEM),
    ("mprotect", &[libc::SYS_mprotect], libc::EACCES),
    ("mremap", &[libc::SYS_mremap], libc::ENOMEM),
    ("munmap", &[libc::SYS_munmap], libc::EPERM),
    ("nanosleep", &[libc::SYS_nanosleep, libc::SYS_clock_nanosleep], libc::EPERM),
    ("openat", &[libc::SYS_openat], libc::EMFILE),
    ("ppoll", &[libc::SYS_ppoll], libc::EPERM),
    ("prctl", &[libc::SYS_prctl], libc::EPERM),
    ("prlimit", &[libc::SYS_prlimit64], libc::EPERM),
    ("process_madvise", &[libc::SYS_process_madvise], libc::EPERM),
    ("process_vm_readv", &[libc::SYS_process_vm_readv], libc::EPERM),
    ("read", &[libc::SYS_read], libc::EPERM),
    ("readlinkat", &[libc::SYS_readlinkat], libc::EPERM),
    ("readv", &[libc::SYS_readv], libc::EPERM),
    ("remap_file_pages", &[libc::SYS_remap_file_pages], libc::EPERM),
    ("sched_yield", &[libc::SYS_sched_yield], libc::EPERM),
    ("shmat", &[libc::SYS_shmat, libc::SYS_shmdt, libc::SYS_shmctl], libc::EPERM),
    ("sigprocmask", &[libc::SYS_rt_sigprocmask], libc::EPERM),
    ("stat", &[libc::SYS_fstat, libc::SYS_newfstatat, libc::SYS_statx], libc::EPERM),
    ("sysinfo", &[libc::SYS_sysinfo], libc::EPERM),
    ("uname", &[libc::SYS_uname], libc::EPERM),
    ("userfaultfd", &[libc::SYS_userfaultfd], libc::EPERM),
];

/// Sees what the kernel reads through a pin, with no call but `io_uring_enter`.
struct Witness {
    file: File,
    view: *const u64,
    stamp: u64,
}

impl Witness {
    fn new() -> Self {
        // SAFETY: the name is a C string, the descriptor is new, and the kernel chooses the address.
        unsafe {
            let file = File::from_raw_fd(libc::memfd_create(c"witness".as_ptr(), 0));
            file.set_len(8).unwrap();
            let view = libc::mmap(0 as _, 8, PROT_READ, MAP_SHARED, file.as_raw_fd(), 0);
            assert_ne!(view, libc::MAP_FAILED);
            Self { file, view: view.cast(), stamp: 0 }
        }
    }

    /// Two requests, each of which must fail or be fresh.
    fn check(&mut self, cache: &Cache<Uring>, addr: usize, after: &str) {
        for _ in 0..2 {
            self.stamp += 1;
            // SAFETY: the page is ours, and is mapped.
            let bytes = unsafe {
                (addr as *mut u64).write(self.stamp);
                std::slice::from_raw_parts(addr as *const u8, 8)
            };
            if let Ok(handle) = cache.acquire(bytes, Access::LOCAL_WRITE) {
                cache.registrar().write_fixed(&self.file, handle.key(), bytes, Some(0)).unwrap();
                // SAFETY: the view is never unmapped.
                assert_eq!(unsafe { self.view.read_volatile() }, self.stamp, "stale after {after}");
            }
        }
    }

    /// Changes the first page in each way that is still allowed.
    fn change_and_check(&mut self, cache: &Cache<Uring>, pages: &Pages) {
        let (addr, len) = (pages.addr, testkit::page_size());
        let (at, spare) = (addr as *mut libc::c_void, pages.page(1) as *mut libc::c_void);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        // SAFETY: the pages are ours, and no reference points into them between checks.
        unsafe {
            self.check(cache, addr, "nothing");
            libc::madvise(at, len, libc::MADV_DONTNEED);
            self.check(cache, addr, "a discard");
            let keep = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
            libc::mremap(spare, len, len, keep, at);
            self.check(cache, addr, "a move");
            libc::mmap(at, len, PROT_READ | PROT_WRITE, flags, -1, 0);
            self.check(cache, addr, "a mapping over it");
        }
    }
}

/// Returns the count of hits, which is 0 if the cache does not open.
fn scenario(options: &str, deny_before: impl FnOnce(), deny_after: impl FnOnce()) -> u64 {
    let (mut witness, uring) = (Witness::new(), Uring::new().unwrap());
    let [old, new] = [(); 2].map(|()| ManuallyDrop::new(Pages::new(2)));
    deny_before();
    let config = Config::default().with_options(options).unwrap();
    let Ok(cache) = Cache::new(uring, config) else { return 0 };
    witness.check(&cache, old.addr, "the opening");
    deny_after();
    let subscription = mrcache::monitor::subscribe(AddrRange::ALL, drop);
    witness.change_and_check(&cache, &old);
    witness.change_and_check(&cache, &new);
    let _ = (mrcache::monitor::wait_for_delivery(), cache.reclaim());
    drop(subscription);
    let hits = cache.counters().hits;
    let _ = cache.flush();
    hits
}

fn each_denial_is_survived(options: &str) {
    testkit::isolated(|| {
        // The monitors are started only in children, so that each start meets its filter.
        let works = |body: &dyn Fn()| {
            let timed = || {
                // SAFETY: no preconditions. The signal ends a child that hangs.
                unsafe { libc::alarm(60) };
                body();
            };
            catch_unwind(AssertUnwindSafe(|| testkit::in_fork(timed))).is_ok()
        };
        let config = || Config::default().with_strict(true);
        if !works(&|| drop(Cache::new(Uring::new().unwrap(), config()).unwrap())) {
            return testkit::skip("it needs io_uring, memhooks and uffd");
        }
        assert!(works(&|| assert!(scenario(options, || (), || ()) >= 8)), "with nothing denied");

        let mut failures = Vec::new();
        for &(name, calls, errno) in DENIALS {
            let deny = || calls.iter().for_each(|&call| testkit::deny(call, errno));
            if !works(&|| _ = scenario(options, deny, || ())) {
                failures.push(format!("{name} before the opening"));
            }
            // Nothing could wake a thread that was already asleep, in this or any other library.
            if name != "futex" && !works(&|| _ = scenario(options, || (), deny)) {
                failures.push(format!("{name} after the opening"));
            }
        }
        assert!(failures.is_empty(), "{failures:#?}");
    });
}

#[test]
fn the_scenario_notices_a_stale_pin() {
    testkit::isolated(|| {
        if let Err(why) = Uring::new() {
            return testkit::skip(&why.to_string());
        }
        let panic = catch_unwind(|| scenario("monitors=manual", || (), || ())).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("stale after a discard"));
    });
}

#[test]
fn under_auto() {
    each_denial_is_survived("monitors=auto");
}

#[test]
fn under_uffd() {
    each_denial_is_survived("monitors=uffd");
}

#[test]
fn under_strict() {
    each_denial_is_survived("strict=on");
}
