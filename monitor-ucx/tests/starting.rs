//! The monitor on UCX 1.22, in processes that lack something. What it hears is in the coverage
//! matrix, and how it gets on with other patchers in the tests of `mrcache-peers`.
#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own memory")]

use monitor_core::{AddrRange, Event, InlineSubscriber, Role, subscribe_inline};
use monitor_ucx::MONITOR;
use std::ffi::{CString, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{env, thread};
use testkit::{Pages, deny, eventually, in_fork, with_each_allocation_failing};

#[global_allocator]
static HEAP: testkit::FailingHeap = testkit::FailingHeap;

/// Runs `body` in a process of its own, which has loaded UCX.
fn with_ucx(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    let tools = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let ucs = tools.join("mrcache/ucx/lib/libucs.so.0");
    if !ucs.exists() {
        return testkit::skip("`.ci/run uffd` installs the UCX that it needs");
    }
    testkit::isolated_with(prepare, || {
        let path = CString::new(ucs.to_str().unwrap()).unwrap();
        assert!(
            !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null()
        );
        body();
    });
}

/// Preloads a library with an `mmap` like tcmalloc's.
fn with_own_mmap(command: &mut Command) {
    let dir = testkit::scratch_dir(&format!("ucx-{}", thread::current().name().unwrap()));
    let (source, library) = (dir.join("own.c"), dir.join("libown-mmap.so"));
    let text = "long syscall(long, ...);\n\
        long mmap(long a, long b, long c, long d, long e, long f) {\n\
            return syscall(9, a, b, c, d, e, f);\n\
        }\n";
    std::fs::write(&source, text).unwrap();
    testkit::run(testkit::cc().args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
    command.env("LD_PRELOAD", library);
}

/// How many events `change` gives on `range`.
fn events_on(range: AddrRange, change: impl FnOnce()) -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    struct Counter;
    unsafe impl InlineSubscriber for Counter {
        fn on_event(&self, _: Event) {
            COUNT.fetch_add(1, SeqCst);
        }
    }
    let _subscription = subscribe_inline(range, Counter).unwrap();
    change();
    COUNT.swap(0, SeqCst)
}

fn assert_hears_a_discard(pages: &Pages) {
    let range = AddrRange::saturating(pages.addr, pages.len);
    MONITOR.watch(range, Role::Sole).unwrap();
    let discard = || _ = unsafe { libc::madvise(pages.addr as _, pages.len, libc::MADV_DONTNEED) };
    assert_eq!(events_on(range, discard), 2, "one before the call, and one after");
}

#[test]
fn a_request_starts_it_only_where_an_opening_has_found_ucx() {
    with_ucx(
        |_| {},
        || {
            let why = MONITOR.start_in_request().unwrap_err().to_string();
            assert!(why.contains("when the cache opened"), "{why}");
            MONITOR.start().unwrap();
            in_fork(|| {
                MONITOR.start_in_request().unwrap();
                assert_hears_a_discard(&Pages::new(1));
            });
        },
    );
}

#[test]
fn a_start_without_memory_is_refused_and_the_next_works() {
    with_ucx(
        |_| {},
        || {
            let check = |started: Result<(), monitor_core::Refusal>| {
                if let Err(why) = started {
                    assert!(why.to_string().contains("out of memory"), "{why}");
                    assert!(MONITOR.watch(AddrRange::ALL, Role::Sole).is_err());
                }
                MONITOR.start().unwrap();
                assert_hears_a_discard(&Pages::new(1));
            };
            assert_eq!(with_each_allocation_failing(|| MONITOR.start(), check), 2);
        },
    );
}

#[test]
fn an_mmap_that_bypasses_libc_is_named_if_there_is_memory_for_that() {
    with_ucx(with_own_mmap, || {
        let check = |started: Result<(), monitor_core::Refusal>| {
            let why = started.unwrap_err().to_string();
            assert!(why.contains("memory") || why.contains("did not hear"), "{why}");
            let why = MONITOR.start().unwrap_err().to_string();
            assert!(why.starts_with("UCX did not hear a call to mmap: "), "{why}");
            assert!(why.contains("libown-mmap.so has one of its own"), "{why}");
        };
        assert!(with_each_allocation_failing(|| MONITOR.start(), check) > 1);
    });
}

#[test]
fn a_denied_call_refuses_the_start_or_does_no_harm() {
    with_ucx(
        |_| {},
        || {
            let pages = Pages::new(1);
            for call in [
                libc::SYS_brk,
                libc::SYS_getpid,
                libc::SYS_mremap,
                libc::SYS_munmap,
                libc::SYS_openat,
                libc::SYS_read,
                libc::SYS_shmat,
                libc::SYS_shmctl,
            ] {
                in_fork(|| {
                    deny(call, libc::EPERM);
                    MONITOR.start().unwrap();
                    assert_hears_a_discard(&pages);
                });
            }
            deny(libc::SYS_mmap, libc::ENOMEM);
            let why = MONITOR.start().unwrap_err().to_string();
            assert!(why.contains("mmap: Cannot allocate memory"), "{why}");
        },
    );
}

#[test]
fn a_segment_is_reported_though_the_list_of_mappings_cannot_be_read() {
    with_ucx(
        |_| {},
        || unsafe {
            MONITOR.start().unwrap();
            let id = libc::shmget(libc::IPC_PRIVATE, 1 << 20, 0o600);
            let addr = libc::shmat(id, std::ptr::null(), 0);
            assert_eq!(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()), 0);
            deny(libc::SYS_openat, libc::EMFILE);
            let last_byte = AddrRange::saturating(addr as usize + (1 << 20) - 1, 1);
            assert_eq!(events_on(last_byte, || assert_eq!(libc::shmdt(addr), 0)), 1);
        },
    );
}

#[test]
fn remapping_the_result_of_a_failed_mmap_just_fails() {
    with_ucx(
        |_| {},
        || {
            MONITOR.start().unwrap();
            let remap = || {
                let result =
                    unsafe { libc::mremap(libc::MAP_FAILED, 4096, 8192, libc::MREMAP_MAYMOVE) };
                assert_eq!(result, libc::MAP_FAILED);
            };
            assert_eq!(events_on(AddrRange::saturating(0, usize::MAX / 2), remap), 0);
        },
    );
}

#[test]
fn threads_that_start_it_at_once_add_its_handlers_once() {
    with_ucx(
        |_| {},
        || {
            let barrier = std::sync::Barrier::new(8);
            thread::scope(|scope| {
                for _ in 0..8 {
                    scope.spawn(|| (barrier.wait(), MONITOR.start().unwrap()));
                }
            });
            assert_hears_a_discard(&Pages::new(1));
        },
    );
}

#[test]
fn a_child_forked_during_a_hooked_call_gets_its_refusal() {
    const MARK: usize = 0x1001;
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn stall(_: c_int, munmap: *const [usize; 2], _: *const c_void) {
        if unsafe { (*munmap)[1] } == MARK {
            IS_INSIDE.store(true, SeqCst);
            unsafe { libc::pause() };
        }
    }
    type Handler = unsafe extern "C" fn(c_int, *const [usize; 2], *const c_void);
    type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, usize) -> i8;
    with_ucx(with_own_mmap, || unsafe {
        MONITOR.start().unwrap_err();
        let set = libc::dlsym(libc::RTLD_DEFAULT, c"ucm_set_event_handler".as_ptr());
        let (munmap, no_install) = (1 << 1, 1 << 24);
        let set = std::mem::transmute::<*mut c_void, SetHandler>(set);
        assert_eq!(set(munmap | no_install, -1, stall, 0), 0);
        thread::spawn(|| libc::munmap(MARK as _, 1));
        eventually("a thread holds UCX's lock", || IS_INSIDE.load(SeqCst));
        in_fork(|| {
            libc::alarm(20);
            assert!(MONITOR.start().unwrap_err().to_string().contains("did not hear"));
        });
    });
}
