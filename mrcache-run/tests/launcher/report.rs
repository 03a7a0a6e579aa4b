//! What the report says of a job, and what following it does.

use crate::rig::{Mpi, assert_has, has, launcher, prefix, reporting, run_job, ucx_user};
use std::fs;
use std::process::{Command, Stdio};
use testkit::{run, scratch_dir};

const UCX: &str = "/usr/include/ucs/memory/rcache.h";

fn summary(file: &std::path::Path) -> Command {
    let mut command = Command::new(prefix().join("bin/mrcache-info"));
    command.arg("--summary").arg(file);
    command
}

#[test]
fn keeping_freed_blocks_is_advised_where_it_helps_and_then_saves_the_registrations() {
    if has(&[UCX]) {
        let plain = run(reporting().arg(ucx_user(&[])).arg("free"));
        assert_has(&plain, "made: 20\n");
        assert_has(&plain, "] UCX: fed (test); registrations: 20, invalidations: 20\n");
        assert_has(&plain, "] hits: not counted, misses: 20,");
        assert_has(&plain, "`mrcache-run --keep-freed`");
        let kept = run(reporting().arg("--keep-freed").arg(ucx_user(&[])).arg("free"));
        assert!(kept.contains("made: 1\n") || kept.contains("made: 2\n"), "{kept}");
        assert_has(&kept, "] advice: none");
    }
}

#[test]
fn without_monitors_ucx_keeps_nothing() {
    if has(&[UCX]) {
        let printed =
            run(reporting().arg(ucx_user(&[])).arg("free").env("MRCACHE_MONITORS", "none"));
        assert_has(&printed, "made: 60\n");
        assert_has(&printed, "] UCX: off (test); registrations: 60,");
    }
}

#[test]
fn a_wrapper_script_adds_no_report_to_its_programs() {
    assert_has(&run(reporting().arg("true")), "] peers: none");
    if has(&[UCX]) {
        let report = run(reporting().args(["bash", "-c", "$0 free; exit"]).arg(ucx_user(&[])));
        assert_eq!(report.matches("] report: ").count(), 1, "{report}");
        assert_has(&report, "] UCX: fed");
    }
}

#[test]
fn a_report_or_a_log_into_a_closed_pipe_ends_nothing() {
    if has(&[UCX]) {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = reporting();
        command.arg(ucx_user(&[])).arg("free").env("MRCACHE_LOG", "debug");
        assert_eq!(command.stdout(Stdio::null()).stderr(closed).status().unwrap().code(), Some(0));
    }
}

#[test]
fn the_reports_of_a_job_are_summed_up() {
    let file = scratch_dir("launcher-summary").join("job.json");
    if Mpi::Mpich.is_here() && has(&[UCX]) {
        let _ = fs::remove_file(&file);
        let program = file.with_file_name("a \"quoted\"\\name");
        run(Command::new("install").arg(ucx_user(&[])).arg(&program));
        run_job(Mpi::Mpich.job("", true).arg(program).arg("free").env("MRCACHE_REPORT", &file));
        run(Command::new(launcher()).arg("true").env("MRCACHE_REPORT", &file));
        let printed = run(&mut summary(&file));
        assert_has(&printed, "3 processes of a \"quoted\"\\name, true on 1 host\n");
        assert_has(&printed, "2 of 3: UCX: fed (test); registrations: 40\n1 of 3: no peer\n");
        assert_has(&printed, "hits: not counted, misses: 40, evictions: 0, invalidations: 40\n");
        assert_has(&printed, "advice for 2 of 3: buffers are often unmapped");
    }
    for (contents, cause) in [
        ("mrcache[7] report: true", "ends in .json"),
        ("{\"report_version\":2}", "version 2 needs a later"),
        ("{\"report_version\":1,", "EOF"),
        ("[]", "not a report"),
        ("", "needs the files"),
    ] {
        fs::write(&file, contents).unwrap();
        let output = summary(&file).output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), cause);
        assert_eq!(output.status.code(), Some(2));
    }
}

#[test]
fn the_manual_pages_are_well_formed_and_name_every_option() {
    if has(&["/usr/bin/groff"]) {
        for name in ["mrcache-run", "mrcache-info"] {
            let page = prefix().join(format!("share/man/man1/{name}.1"));
            assert_eq!(run(Command::new("groff").args(["-man", "-ww", "-z"]).arg(&page)), "");
            let page = fs::read_to_string(page).unwrap().replace("\\-", "-");
            let help = run(Command::new(prefix().join("bin").join(name)).arg("--help"));
            let words = help.split(|it: char| !it.is_ascii_alphabetic() && it != '-');
            words.filter(|word| word.starts_with("--")).for_each(|flag| assert_has(&page, flag));
        }
    }
}
