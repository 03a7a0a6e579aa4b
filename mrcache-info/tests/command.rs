//! The command, run as a user would, also under seccomp filters and a lock limit.

use serde_json::{Value, json};
use std::process::{Command, Output, Stdio};

fn info(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mrcache-info"));
    command.args(arguments).env_clear();
    command
}

fn output(command: &mut Command, status: i32) -> (String, String) {
    let Output { status: actual, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(actual.code(), Some(status), "{stdout}{stderr}");
    (stdout, stderr)
}

fn report(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&output(command.arg("--json"), status).0).unwrap()
}

fn find<'a>(list: &'a Value, field: &str, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[field] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list}"))
}

#[track_caller]
fn assert_fails(list: &Value, name: &str, advice: &str) {
    let finding = find(list, "name", name);
    assert_eq!(finding["works"], false, "{finding}");
    assert!(finding["detail"].as_str().unwrap().contains(advice), "{finding}");
}

/// Whether the kernel here allows what the tests then take away. If not, the test is skipped.
fn everything_works() -> bool {
    let report = report(&mut info(&[]), 0);
    [("monitors", "memhooks"), ("monitors", "uffd"), ("registrars", "uring")].iter().all(
        |(list, name)| {
            let finding = find(&report[list], "name", name);
            if finding["works"] != true {
                testkit::skip(&finding.to_string());
            }
            finding["works"] == true
        },
    )
}

#[test]
fn both_forms_name_everything_and_give_a_reason_for_each_failure() {
    let (report, (text, _)) = (report(&mut info(&[]), 0), output(&mut info(&[]), 0));
    let monitors = ["memhooks", "ucx", "uffd", "cuda", "hip", "manual"].map(|it| ("monitors", it));
    for (list, name) in monitors.into_iter().chain(["uring", "verbs"].map(|it| ("registrars", it)))
    {
        let finding = find(&report[list], "name", name);
        let line = text.lines().find(|line| line.starts_with(&format!("  {name} "))).unwrap();
        assert_eq!(line.split_whitespace().take(4).any(|word| word == "works"), finding["works"]);
        assert!(finding["works"] == true || finding["detail"].as_str().unwrap().len() > 10);
    }
    assert_eq!(report["patchers"], json!([]));
    if everything_works() {
        let cached = json!({ "error": null, "monitors": ["memhooks"], "blind_spot": null, "uncached": null });
        assert_eq!(report["cache"], cached);
        assert!(text.ends_with("host memory is cached, under memhooks\n"), "{text}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_library_that_makes_userfaultfd_necessary_is_named() {
    if everything_works() {
        let dir = testkit::scratch_dir("info");
        let (source, library) = (dir.join("unmaps.s"), dir.join("libunmaps.so"));
        std::fs::write(&source, "mov $11, %eax\nsyscall\nret\n").unwrap();
        testkit::run(
            testkit::cc().args(["-shared", "-Wl,-z,noexecstack", "-o"]).arg(&library).arg(source),
        );
        let load = || info(&["--load", library.to_str().unwrap()]);
        let cache = &report(&mut load(), 0)["cache"];
        assert_eq!(cache["monitors"], json!(["memhooks", "uffd"]));
        assert!(cache["blind_spot"].as_str().unwrap().contains("libunmaps.so"), "{cache}");
        assert!(output(&mut load(), 0).0.contains("libunmaps.so makes a system call of its own"));
    }
    assert!(output(&mut info(&["--load", "libnone.so"]), 2).1.contains("libnone.so"));
}

#[test]
fn each_setting_comes_with_its_source() {
    let mut command = info(&["max_entries=7", "monitors=none"]);
    command.env("MRCACHE_MAX_ENTRIES", "5").env("MRCACHE_BACKGROUND", "off");
    let report = report(&mut command, 0);
    for (key, value, source) in [
        ("max_entries", "7", "code"),
        ("background", "off", "environment"),
        ("strict", "off", "default"),
    ] {
        let expected = json!({ "key": key, "value": value, "source": source });
        assert_eq!(*find(&report["settings"], "key", key), expected);
    }
    assert!(report["cache"]["uncached"].as_str().unwrap().contains("no monitor"));
}

#[test]
fn a_containers_filter_is_named_and_strict_then_fails() {
    testkit::isolated(|| {
        if !everything_works() {
            return;
        }
        testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
        testkit::deny(libc::SYS_io_uring_setup, libc::EPERM);
        let report = report(&mut info(&["strict=on"]), 1);
        assert_fails(&report["monitors"], "uffd", "seccomp");
        assert_fails(&report["registrars"], "uring", "seccomp");
        assert!(report["cache"]["error"].as_str().unwrap().contains("`uffd`"));
        assert!(output(&mut info(&["strict=on"]), 1).0.contains("no cache opens"));
    });
}

#[test]
fn a_lock_limit_is_shown_and_blamed() {
    testkit::isolated(|| {
        if !everything_works() {
            return;
        }
        // An ordinary user may be unable to reach the checkout by its path.
        let program = std::fs::File::open(env!("CARGO_BIN_EXE_mrcache-info")).unwrap();
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&program));
        testkit::drop_privileges(2048);
        let report = report(Command::new(&path).env_clear(), 0);
        assert_eq!(report["lock_limit"], 2048);
        assert_fails(&report["registrars"], "uring", "ulimit -l");
        assert!(output(Command::new(&path).env_clear(), 0).0.contains("Lock limit: 2 KiB"));
    });
}

#[test]
fn bad_input_is_named_and_prints_no_report() {
    let mut bad_variable = info(&[]);
    bad_variable.env("MRCACHE_MAX_BYTES", "lots");
    for (mut command, cause) in [
        (info(&["--jsno"]), "unknown flag `--jsno`"),
        (info(&["colour=red"]), "unknown option `colour`"),
        (info(&["uffd"]), "key=value"),
        (bad_variable, "MRCACHE_MAX_BYTES"),
    ] {
        let (stdout, stderr) = output(&mut command, 2);
        assert!(stdout.is_empty() && stderr.contains(cause), "{stdout}{stderr}");
    }
}

#[test]
fn help_and_version_work_whatever_the_environment() {
    let run = |flag| output(info(&[flag]).env("MRCACHE_NONSENSE", "1"), 0).0;
    assert!(run("--help").contains("Usage: mrcache-info"));
    assert!(run("--version").contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_disk_is() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(!output(info(&[]).stdout(writer), 0).1.contains("mrcache-info"));
    let full = Stdio::from(std::fs::File::create("/dev/full").unwrap());
    assert!(output(info(&[]).stdout(full), 2).1.contains("cannot write"));
}
