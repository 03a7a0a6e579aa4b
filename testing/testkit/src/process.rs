//! A process for each test, under a watchdog.

use crate::watchdog::Watchdog;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

const LONGEST_WAIT: Duration = Duration::from_secs(30);
const CHILD: &str = "TESTKIT_CHILD";
const FINISHED: &str = "testkit: the body ran to its end";

/// Runs the calling test's body in a process of its own, under a watchdog.
///
/// `TESTKIT_RUNNER` may name an emulator or a loader, with its arguments, to start it through.
pub fn isolated(body: impl FnOnce()) {
    isolated_with(|_| {}, body);
}

/// As [`isolated`]; `prepare` may set the child's environment. One test may call it in a loop,
/// provided that the body is the same each time.
pub fn isolated_with(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if env::var_os(CHILD).is_some() {
        body();
        println!("{FINISHED}");
        std::process::exit(0);
    }
    let program = env::current_exe().expect("the test has a path");
    let runner = env::var("TESTKIT_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace().map(Into::into).chain([program]);
    let mut command = Command::new(words.next().expect("there is a program"));
    let test = thread::current().name().expect("tests run on named threads").to_owned();
    command
        .args(words)
        .args([&test, "--exact", "--nocapture", "--include-ignored"])
        .env(CHILD, "1");
    prepare(&mut command);
    let output = run(&mut command);
    assert!(output.contains(FINISHED), "the child did not run {test}:\n{output}");
    for line in output.lines().filter(|line| line.contains("skipped: ")) {
        say(line);
    }
}

/// Runs a command under the watchdog, and returns both its outputs. Panics unless it succeeds.
pub fn run(command: &mut Command) -> String {
    let (mut reader, writer) = io::pipe().expect("a pipe opens");
    command.stdin(Stdio::null()).stdout(writer.try_clone().expect("a pipe clones")).stderr(writer);
    let mut child =
        command.process_group(0).spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    command.stdout(Stdio::null()).stderr(Stdio::null()); // Closes our ends of the pipe.
    let watchdog = Watchdog::over_group(child.id());
    let mut output = Vec::new();
    reader.read_to_end(&mut output).expect("the pipe reads");
    let status = child.wait().expect("the child can be waited for");
    let output = String::from_utf8_lossy(&output).into_owned();
    assert!(!watchdog.has_struck(), "{command:?} hung:\n{output}");
    assert!(status.success(), "{command:?} ended with {status}:\n{output}");
    output
}

/// Runs `body` in a forked child, and panics unless it finishes. Use it inside [`isolated`].
pub fn in_fork(body: impl FnOnce()) {
    // SAFETY: the child runs the body and exits; the parent waits for it.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "fork: {}", io::Error::last_os_error());
        if child == 0 {
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        while libc::waitpid(child, &mut status, 0) != child {
            assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::Interrupted);
        }
        assert_eq!(status, 0, "the forked child failed");
    }
}

/// Makes this process an ordinary user's, with a lock limit of `bytes`. Use it inside [`isolated`].
pub fn drop_privileges(bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: plain calls on this process's own credentials.
    unsafe {
        assert_eq!(
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit),
            0,
            "{}",
            io::Error::last_os_error()
        );
        if libc::geteuid() == 0 {
            // io_uring charges pins to the user, so each process gets a user of its own.
            assert_eq!(libc::setuid(40_000 + std::process::id() % 20_000), 0);
            libc::prctl(libc::PR_SET_DUMPABLE, 1);
        }
    }
}

/// Waits for something that another thread must bring about, and panics if it does not.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + LONGEST_WAIT;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Says why the calling test cannot run here. In CI that is a failure.
#[track_caller]
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none_or(|ci| ci.is_empty()), "cannot be skipped in CI: {why}");
    skip_without_gpu(why);
}

/// Says that the calling test needs a GPU, which is the one thing that CI may lack.
pub fn skip_without_gpu(why: &str) {
    say(&format!("{} skipped: {why}", thread::current().name().unwrap_or("test")));
}

/// Prints past the test harness's capture.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
