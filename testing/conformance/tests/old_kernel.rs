//! Before Linux 5.12 a fork shares pinned hugetlb pages with the child, and the parent's next write
//! goes to a copy. Run it with `cargo xtask guest --kernel 5.10 --test -p conformance --test old_kernel`.
#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the test's own memory")]

use conformance::{Judge, VerbsJudge, is_fresh};
use mrcache::{Cache, Config};
use std::ffi::{c_int, c_long, c_void};
use std::ptr::null_mut;

const HUGE_PAGE: usize = 2 << 20;

type Fork = fn() -> c_long;

/// In each the child waits to be killed.
const FORKS: [(&str, Fork); 4] = [
    ("_Fork", || {
        let fork = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"_Fork".as_ptr()) };
        let fork: Option<extern "C" fn() -> c_int> = unsafe { std::mem::transmute(fork) };
        waiting(fork.expect("glibc is 2.34 or later")().into())
    }),
    ("syscall()", || waiting(unsafe { libc::syscall(libc::SYS_fork) })),
    ("an instruction of the program's", || {
        let child;
        unsafe {
            std::arch::asm!("mov eax, 57", "syscall", out("rax") child, out("rcx") _, out("r11") _);
        }
        waiting(child)
    }),
    ("clone()", || {
        extern "C" fn body(_: *mut c_void) -> c_int {
            waiting(0) as c_int
        }
        let stack = vec![0_u128; 4096].leak().as_mut_ptr_range().end;
        unsafe { libc::clone(body, stack.cast(), libc::SIGCHLD, null_mut()) }.into()
    }),
];

fn waiting(child: c_long) -> c_long {
    if child == 0 {
        unsafe { libc::_exit(libc::pause()) }
    }
    child
}

/// The kinds of fork after which the parent sends old bytes.
fn stale_after(options: &str) -> Vec<&'static str> {
    let (judge, registrar) = VerbsJudge::open().unwrap();
    let options = format!("fork=keep,{options}");
    let cache = Cache::new(registrar, Config::default().with_options(&options).unwrap()).unwrap();
    let is_stale = |(_, fork): &(_, Fork)| unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB;
        let page =
            libc::mmap(null_mut(), HUGE_PAGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        let bytes = std::slice::from_raw_parts_mut(page.cast::<u8>(), HUGE_PAGE);
        let hits = cache.counters().hits;
        assert!(
            is_fresh(&judge, &cache, &mut bytes[..4096])
                && is_fresh(&judge, &cache, &mut bytes[..4096])
        );
        assert_eq!(cache.counters().hits, hits + 1);
        let child = fork() as libc::pid_t;
        assert!(child > 0);
        let is_fresh = is_fresh(&judge, &cache, &mut bytes[..4096]);
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, null_mut(), 0);
        !is_fresh
    };
    FORKS.into_iter().filter(is_stale).map(|(name, _)| name).collect()
}

#[test]
#[ignore = "it needs the guest with Linux 5.10"]
fn the_parent_is_fresh_after_a_fork_that_runs_no_handler() {
    assert!(mrcache_process::fork_moves_pinned_pages(), "this kernel is too new");
    std::fs::write("/proc/sys/vm/nr_hugepages", "32").unwrap();
    // The control comes first, because hooks stay once they are in.
    assert_eq!(stale_after("monitors=manual"), FORKS.map(|(name, _)| name));
    assert_eq!(stale_after(""), [""; 0]);
}
