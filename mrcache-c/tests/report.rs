//! `MRCACHE_REPORT` and `MRCACHE_LOG` in a C program.

use std::process::Command;

#[test]
fn a_c_program_prints_its_report_and_its_log_only_when_asked() {
    let mut program = Command::new(mrcache_ctest::build("mrcache-c/tests/c/reported.c", &[]));
    assert_eq!(testkit::run(&mut program), "");
    let printed = testkit::run(program.env("MRCACHE_REPORT", "stderr").env("MRCACHE_LOG", "debug"));
    assert!(printed.contains("] debug: miss range="), "{printed}");
    assert!(printed.contains("] hits: 2, misses: 1,"), "{printed}");
}
