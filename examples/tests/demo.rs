//! The demo, as an ordinary user with a lock limit of 8 MiB.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Command, Output};
use testkit::{deny, drop_privileges, isolated, skip};

/// `cargo test` builds the examples beside the tests.
fn demo(prepare: impl FnOnce()) -> Output {
    let path = std::env::current_exe().unwrap().with_file_name("../examples/demo");
    let program = File::open(path).expect("the demo is built, as by `cargo test -p examples`");
    drop_privileges(8 << 20);
    prepare();
    // The user that we have become may not be allowed into the checkout.
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())).output().unwrap()
}

#[test]
fn the_demo_sends_wrong_bytes_only_when_nothing_reports_the_frees() {
    isolated(|| {
        if let Err(why) = uring_reg::Uring::with_slots(1) {
            return skip(&why.to_string());
        }
        let output = demo(|| {});
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8(output.stdout).unwrap();
        let [_, unwatched, cached, uncached, _, new] = text.split("\n\n").collect::<Vec<_>>()[..]
        else {
            panic!("{text}");
        };
        assert!(new.contains("2 MiB") && new.contains("with the allocator"), "{text}");
        assert!(unwatched.contains("bytes are WRONG"), "{text}");
        assert!(cached.contains("1950 hits, 50 misses (0 uncached)"), "{text}");
        assert!(uncached.contains("0 hits, 2000 misses (2000 uncached)"), "{text}");
        assert!([cached, uncached].iter().all(|part| part.contains("bytes are right")), "{text}");
    });
}

#[test]
fn where_io_uring_is_forbidden_the_demo_says_so_and_why() {
    isolated(|| {
        let output = demo(|| deny(libc::SYS_io_uring_setup, libc::EPERM));
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && text.contains("io_uring is forbidden "), "{text}");
    });
}
