//! Real programs with the default settings: those that bypass libc stay fresh, and the others pay
//! nothing. Each prints its monitors, whether it had hits, and why its last request was uncached.
#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]

use mrcache_ctest::{build, compile};
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::{run, scratch_dir, skip};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const PATCHED: &str = "memhooks; hits; \n";
const COVERED: &str = "memhooks+uffd; hits; \n";

fn source(name: &str) -> String {
    format!("{HERE}/{name}")
}

fn probe() -> String {
    build(&source("probe.c"), &["-shared", "-fPIC"]).display().to_string()
}

/// A command for `program`, unless running it with `trial` fails. Then the test is skipped.
fn tool(program: &str, trial: &[&str]) -> Option<Command> {
    if Command::new(program).args(trial).output().is_ok_and(|output| output.status.success()) {
        return Some(Command::new(program));
    }
    skip(&format!("`{program} {}` fails", trial.join(" ")));
    None
}

fn has_liburing() -> bool {
    tool("pkg-config", &["liburing"]).is_some() && mrcache_ctest::has_pins()
}

fn library(name: &str, flags: &[&str]) -> PathBuf {
    compile(&source(name), &[&["-shared", "-fPIC"], flags].concat())
}

/// What `bypass.c` prints with this library, both if that is loaded early and if it is loaded late.
fn bypass(library: &Path, prepare: fn(&mut Command) -> &mut Command) -> [String; 2] {
    let program = compile(&source("bypass.c"), &[&probe(), "-ldl"]);
    ["early", "late"].map(|when| run(prepare(Command::new(&program).arg(library).arg(when))))
}

fn as_it_is(command: &mut Command) -> &mut Command {
    command
}

/// Denies the call to the command, as Docker does.
fn without_userfaultfd(command: &mut Command) -> &mut Command {
    use std::os::unix::process::CommandExt;
    let deny = || {
        testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
        Ok(())
    };
    // SAFETY: it allocates, which glibc allows after a fork, and takes no lock.
    unsafe { command.pre_exec(deny) }
}

#[track_caller]
fn assert_uncached(report: &str, culprit: &str) {
    assert!(report.starts_with("memhooks; "), "{report}");
    assert!(report.contains(culprit) && report.contains("`uffd` cannot start"), "{report}");
}

fn assert_is_ordinary(compiler: &str, name: &str) {
    let Some(mut compiler) = tool(compiler, &["--version"]) else { return };
    let program = scratch_dir("programs").join(name);
    compiler.args(["-Wall", "-Wextra", "-Werror", "-O2", "-fopenmp", &source(name), &probe()]);
    run(compiler.arg("-o").arg(&program));
    assert_eq!(run(&mut Command::new(program)), PATCHED);
}

#[test]
fn a_cpp_program_hits_at_once_with_no_system_call_and_no_userfaultfd() {
    assert_is_ordinary("c++", "ordinary.cpp");
}

#[test]
fn so_does_a_fortran_program() {
    assert_is_ordinary("gfortran", "ordinary.f90");
}

#[test]
fn so_does_a_numpy_program() {
    let Some(mut python) = tool("/usr/bin/python3", &["-c", "import numpy"]) else { return };
    assert_eq!(run(python.arg(source("ordinary.py")).arg(probe())), PATCHED);
}

/// Builds `source` with Go, unless that is missing.
fn go_build(source: &str, mode: &str) -> Option<PathBuf> {
    let (mut go, dir) = (tool("go", &["version"])?, scratch_dir("programs"));
    let output = dir.join(source).with_extension("built");
    go.env("GOCACHE", dir.join("go-cache")).env("CGO_LDFLAGS", probe()).current_dir(HERE);
    run(go.args(["build", "-buildmode", mode, "-o"]).arg(&output).arg(source));
    Some(output)
}

#[test]
fn a_go_program_is_patched() {
    let Some(program) = go_build("heap.go", "exe") else { return };
    assert_eq!(run(without_userfaultfd(&mut Command::new(&program))), PATCHED);
    let control = Command::new(&program).env("MRCACHE_MONITORS", "manual").output().unwrap();
    assert!(String::from_utf8_lossy(&control.stderr).contains("not true: probe_is_fresh"));
}

#[test]
fn so_is_a_go_library_whether_it_is_running_or_being_loaded() {
    let Some(library) = go_build("library.go", "c-shared") else { return };
    let program = compile(&source("go_host.c"), &[&probe(), "-ldl"]);
    for when in ["early", "late"] {
        let report = run(without_userfaultfd(Command::new(&program).arg(&library).arg(when)));
        assert_eq!(report, PATCHED, "{when}");
    }
}

#[test]
fn code_may_come_go_and_change_without_harm() {
    let sized = |size: usize, call: &str| library("sized.c", &[&format!("-DPADDING={size}"), call]);
    let paths = [("SMALL", 64), ("LARGE", 72 << 20)].map(|(name, size)| {
        [
            (name.to_owned(), sized(size, "-UOWN_CALL")),
            (format!("{name}_CALL"), sized(size, "-DOWN_CALL")),
        ]
    });
    let variables: Vec<_> =
        paths.iter().flatten().map(|(name, path)| (&**name, path.to_str().unwrap())).collect();
    let program = compile(&source("loading.c"), &[&probe(), "-ldl", "-fPIE", "-pie"]);
    mrcache_ctest::run_cases_with(&program, &variables);
}

#[test]
fn a_call_is_left_to_userfaultfd_only_if_a_jump_table_leads_past_its_patch() {
    for name in ["switch.c", "cold_case.c"] {
        assert_eq!(bypass(&library(name, &[]), as_it_is), [COVERED; 2], "{name}");
        assert_eq!(bypass(&library(name, &["-DHAS_ROOM"]), as_it_is), [PATCHED; 2], "{name}");
    }
}

#[test]
fn a_call_inside_a_switch_is_patched_at_any_optimisation() {
    for level in ["-O0", "-O2", "-Os"] {
        let library = library("compiled_switch.c", &[level]);
        assert_eq!(bypass(&library, without_userfaultfd), [PATCHED; 2], "{level}");
    }
}

#[test]
fn a_ring_with_no_descriptor_and_no_mapping_is_found() {
    if mrcache_process::kernel_version() < Some((6, 5)) {
        return skip("such rings need Linux 6.5");
    }
    if mrcache_ctest::has_pins() {
        mrcache_ctest::run_cases(&compile(&source("hidden_ring.c"), &[&probe()]));
    }
}

#[test]
fn a_librarys_own_instruction_is_patched_at_any_optimisation() {
    for level in ["-O0", "-O2", "-Os"] {
        let library = library("own_call.c", &[level]);
        assert_eq!(bypass(&library, as_it_is), [PATCHED; 2], "{level}");
        assert_eq!(bypass(&library, without_userfaultfd), [PATCHED; 2], "{level}");
    }
}

#[test]
fn a_library_may_come_and_go_while_other_threads_hit() {
    let program = build(&source("reloading.c"), &[&probe(), "-ldl"]);
    assert_eq!(run(Command::new(program).arg(library("own_call.c", &[]))), PATCHED);
}

#[test]
fn one_without_unwind_tables_is_left_to_userfaultfd_and_the_log_names_it() {
    let library = library("own_call.c", &["-fno-asynchronous-unwind-tables"]);
    let name = library.to_str().unwrap();
    assert_eq!(bypass(&library, as_it_is), [COVERED; 2]);
    for report in bypass(&library, without_userfaultfd) {
        assert_uncached(&report, name);
    }
    for log in bypass(&library, |command| command.env("MRCACHE_LOG", "info")) {
        assert!(log.lines().any(|line| line.contains("uffd") && line.contains(name)), "{log}");
    }
}

#[test]
fn advice_through_liburing_is_left_to_userfaultfd() {
    if has_liburing() {
        let library = library("ring.c", &["-luring"]);
        assert_eq!(bypass(&library, as_it_is), [COVERED; 2]);
        for report in bypass(&library, without_userfaultfd) {
            assert_uncached(&report, "liburing");
        }
    }
}

#[test]
fn a_program_that_calls_liburing_keeps_its_entries_when_it_sets_up_a_ring() {
    if has_liburing() {
        let program = compile(&source("first_ring.c"), &[&source("ring.c"), &probe(), "-luring"]);
        assert_eq!(run(&mut Command::new(&program)), COVERED);
        assert_uncached(&run(without_userfaultfd(&mut Command::new(&program))), "io_uring");
        // The same holds if its file cannot be opened by its path.
        let script = r#"cp "$0" "$0.gone" && exec 3<"$0.gone" && rm "$0.gone" && exec /dev/fd/3"#;
        assert_eq!(run(Command::new("sh").args(["-c", script]).arg(&program)), COVERED);
    }
}

#[test]
fn liburing_costs_nothing_until_there_is_a_ring() {
    if has_liburing() {
        let library = library("own_call.c", &["-Wl,--no-as-needed", "-luring"]);
        assert_eq!(bypass(&library, as_it_is), [PATCHED; 2]);
    }
}
