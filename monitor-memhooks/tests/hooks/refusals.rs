//! Where the hooks cannot work they say why, and leave libc as it was.

use crate::miss;
use crate::recorder::events_of;
use monitor_core::AddrRange;
use monitor_memhooks::MONITOR;
use std::process::Command;
use testkit::{Pages, deny, deny_with_bits, isolated, isolated_with};

fn assert_refuses(reason: &str) {
    let refusal = MONITOR.start().unwrap_err().to_string();
    assert!(refusal.contains(reason), "{refusal}");
    assert!(miss().unwrap_err().is_stopped());
    assert_eq!(events_of(|| Pages::new(1).discard(0, 1)), []);
}

#[test]
fn a_policy_against_new_code() {
    isolated(|| {
        deny_with_bits(libc::SYS_mprotect, 2, libc::PROT_EXEC as u32, libc::EACCES);
        assert_refuses("a security policy forbids changing code");
    });
}

#[test]
fn a_failing_swap() {
    isolated(|| {
        deny(libc::SYS_mremap, libc::ENOMEM);
        assert_refuses("cannot patch libc");
    });
}

#[test]
fn an_unreadable_list_of_mappings() {
    isolated(|| {
        let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &none) }, 0);
        assert_refuses("cannot read /proc/self/maps");
    });
}

/// Pages are swapped in rising order, and that of `shmdt` comes after those of the others.
#[test]
fn a_sealed_page_undoes_the_pages_before_it() {
    const SYS_MSEAL: libc::c_long = 462;
    isolated(|| {
        let page = AddrRange::saturating(libc::shmdt as *const () as usize, 32).to_pages();
        if unsafe { libc::syscall(SYS_MSEAL, page.start(), page.len(), 0_usize) } != 0 {
            return testkit::skip("mseal needs Linux 6.10");
        }
        assert_refuses("cannot patch libc");
    });
}

/// The self-test cannot call `brk`, so nothing else would notice that it is not hooked.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_breakpoint_at_the_start_of_brk() {
    isolated(|| {
        let brk = libc::brk as *const () as usize;
        let code = unsafe { &*(brk as *const [u8; 24]) };
        let call = code.windows(2).position(|pair| pair == [0x0f, 0x05]).unwrap();
        // In a thread of its own `malloc` does not call `brk`.
        let test = move || {
            let original = crate::patchers::poke(brk + call, &[0xcc]);
            assert_refuses("a debugger or another patcher has changed");
            crate::patchers::poke(brk + call, &original);
        };
        std::thread::spawn(test).join().unwrap();
    });
}

#[test]
fn address_sanitizer() {
    let output = testkit::cc().arg("-print-file-name=libasan.so").output().unwrap();
    let runtime = String::from_utf8(output.stdout).unwrap();
    if !runtime.starts_with('/') {
        return testkit::skip("the C compiler has no AddressSanitizer");
    }
    let preload = |command: &mut Command| {
        command.env("LD_PRELOAD", runtime.trim()).env("ASAN_OPTIONS", "detect_leaks=0");
    };
    isolated_with(preload, || assert_refuses("AddressSanitizer"));
}

#[test]
fn valgrind() {
    if std::env::var_os("UNDER_VALGRIND").is_some() {
        return assert_refuses("Valgrind");
    }
    if Command::new("valgrind").arg("--version").output().is_err() {
        return testkit::skip("valgrind is not installed");
    }
    let mut command = Command::new("valgrind");
    command.arg("--tool=none").arg(std::env::current_exe().unwrap()).env("UNDER_VALGRIND", "1");
    assert!(testkit::run(command.args(["--exact", "refusals::valgrind"])).contains("1 passed"));
}
