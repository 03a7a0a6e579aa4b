//! `MRCACHE_REPORT` and `MRCACHE_LOG`, in a program that embeds the library and has no code for them.

use mrcache::{Access, AcquireOptions, Cache, Config, Registrar, RegistrarError, Request};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, thread};
use testkit::{Pages, page_size, scratch_dir};

/// Takes a millisecond for each registration.
struct Slow;

impl Registrar for Slow {
    type Key = ();

    fn register(&self, _: &Request) -> Result<(), RegistrarError> {
        thread::sleep(Duration::from_millis(1));
        Ok(())
    }

    fn deregister(&self, (): ()) -> Result<(), RegistrarError> {
        Ok(())
    }
}

fn open() -> Cache<Slow> {
    Cache::new(Slow, Config::from_env().unwrap()).unwrap()
}

fn ask(cache: &Cache<Slow>, pages: &Pages, index: usize) {
    drop(cache.acquire_addr(pages.page(index), page_size(), Access::LOCAL_WRITE).unwrap());
}

/// Runs `program` in a process of its own, with the variables. Returns its standard error.
fn printed_by(program: fn(), variables: &[(&str, &str)]) -> String {
    const MARK: &str = "REPORT_TEST_IS_THE_PROGRAM";
    if env::var_os(MARK).is_some() {
        program();
        std::process::exit(0);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(MARK, "1").envs(variables.iter().copied()).current_dir(scratch_dir("reports"));
    let output = command.output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{printed}");
    printed
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}

/// One cache is closed before the exit, and one is still open.
fn two_caches() {
    let (closed, kept, pages) = (open(), open(), Pages::new(4));
    [0, 0, 0, 2].into_iter().for_each(|index| ask(&closed, &pages, index));
    drop(closed);
    [0, 0].into_iter().for_each(|index| ask(&kept, &pages, index));
    let exact = AcquireOptions::new().uncached();
    drop(kept.acquire_with(pages.page(2), 8, Access::LOCAL_READ, exact).unwrap());
    env::set_current_dir("/").unwrap();
    std::mem::forget((kept, pages));
}

#[test]
fn the_report_adds_up_the_closed_caches_and_the_open_ones() {
    for value in ["stderr", " 'STDERR' ", "1"] {
        let report = printed_by(two_caches, &[("MRCACHE_REPORT", value), ("PMI_RANK", "7")]);
        assert_has(&report, ", rank 7, on ");
        assert_has(&report, "] monitors: memhooks");
        assert_has(&report, "] hits: 3, misses: 4, ");
        assert_has(&report, "] uncached: 0, apart from 1 that the caller did not want kept\n");
        assert_has(
            &report,
            &format!("] peak pinned: {} bytes in the fullest of 2", 2 * page_size()),
        );
        assert_has(&report, "] advice: none\n");
        let time = report.split("time registering: ").nth(1).unwrap().split(' ').next().unwrap();
        assert!(time.parse::<f64>().unwrap() >= 4.0, "{report}");
    }
}

#[test]
fn nothing_is_printed_unless_it_is_asked_for() {
    assert_eq!(printed_by(two_caches, &[]), "");
    assert_eq!(printed_by(two_caches, &[("MRCACHE_REPORT", "off"), ("MRCACHE_LOG", "")]), "");
}

#[test]
fn a_file_is_named_for_its_rank_and_process_and_is_never_overwritten() {
    let folder = scratch_dir("reports/files");
    let run = |name| printed_by(two_caches, &[("MRCACHE_REPORT", name), ("SLURM_PROCID", "12")]);
    run("off");
    fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();

    assert_eq!(run("files/%r-%p-100%%"), "");
    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap();
    let report = fs::read_to_string(file.path()).unwrap();
    let process = report.split(['[', ']']).nth(1).unwrap();
    assert_eq!(file.file_name().to_str().unwrap(), format!("12-{process}-100%"));

    assert_eq!(run("files/shared") + &run("files/shared"), "");
    assert_eq!(fs::read_to_string(folder.join("shared")).unwrap().matches("hits: 3").count(), 2);

    let complaint = run("files/absent/report");
    assert_has(&complaint, "files/absent/report: No such file or directory");
    assert_has(&complaint, "hits: 3");
}

#[test]
fn the_advice_names_the_setting_that_was_in_the_way_and_ends_once_it_is_followed() {
    fn sweep() {
        let (cache, pages) = (open(), Pages::new(64));
        (0..96).for_each(|step| ask(&cache, &pages, step % 32 * 2));
    }
    let eight_pages = (8 * page_size()).to_string();
    for (name, value, better) in [
        ("MRCACHE_MAX_ENTRIES", "8", "64"),
        ("MRCACHE_MAX_BYTES", &eight_pages, "1G"),
        ("MRCACHE_MONITORS", "none", "auto"),
    ] {
        let report = |value| printed_by(sweep, &[("MRCACHE_REPORT", "stderr"), (name, value)]);
        assert_has(report(value).split("advice: ").nth(1).unwrap(), name);
        assert_has(&report(better), "advice: none");
    }
}

#[test]
fn a_program_that_frees_each_buffer_is_told_how_to_keep_its_heap() {
    fn churn() {
        let cache = open();
        for _ in 0..40 {
            let buffer = Vec::<u8>::with_capacity(40 << 20);
            drop(cache.acquire_addr(buffer.as_ptr() as usize, 1 << 20, Access::LOCAL_READ));
        }
    }
    let report = printed_by(churn, &[("MRCACHE_REPORT", "stderr")]);
    let tunables =
        report.split("GLIBC_TUNABLES=").nth(1).expect(&report).split(';').next().unwrap();
    let tuned = printed_by(churn, &[("MRCACHE_REPORT", "stderr"), ("GLIBC_TUNABLES", tunables)]);
    assert_has(&tuned, "hits: 39, misses: 1,");
}

#[test]
fn a_forked_child_reports_only_what_it_did_itself() {
    fn forks() {
        let (cache, pages) = (open(), Pages::new(1));
        (0..5).for_each(|_| ask(&cache, &pages, 0));
        for requests in [0, 2] {
            testkit::in_fork(|| {
                (0..requests).for_each(|_| ask(&cache, &pages, 0));
                std::process::exit(0);
            });
        }
    }
    let report = printed_by(forks, &[("MRCACHE_REPORT", "stderr")]);
    let hits: Vec<_> = report.split("] hits: ").skip(1).map(|rest| &rest[..2]).collect();
    assert_eq!(hits, ["1,", "4,"], "{report}");
}

#[test]
fn the_log_prints_the_events_of_its_level() {
    let log = |level| printed_by(two_caches, &[("MRCACHE_LOG", level)]);
    let debug = log(" Debug\r");
    assert_has(&debug, "] info: a cache has opened options=monitors=auto,");
    assert_eq!(debug.matches("] debug: miss range=").count(), 4, "{debug}");
    assert!(!debug.contains("MRCACHE_LOG"), "{debug}");
    assert!(log("info").contains("] info: ") && !log("info").contains("] debug: "));
    assert_eq!(log("error"), "");
    assert_has(&log("loud"), "MRCACHE_LOG=\"loud\" is none of off, error, warn, info and debug");
}

#[test]
fn the_log_leaves_the_program_its_own_subscriber() {
    use tracing::{Event, Metadata, Subscriber, span};
    static EVENTS: AtomicUsize = AtomicUsize::new(0);
    struct Counting;
    impl Subscriber for Counting {
        fn enabled(&self, _: &Metadata) -> bool {
            true
        }
        fn event(&self, _: &Event) {
            EVENTS.fetch_add(1, Relaxed);
        }
        fn new_span(&self, _: &span::Attributes) -> span::Id {
            span::Id::from_u64(1)
        }
        fn record(&self, _: &span::Id, _: &span::Record) {}
        fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
        fn enter(&self, _: &span::Id) {}
        fn exit(&self, _: &span::Id) {}
    }
    fn subscribes_late() {
        let (cache, pages) = (open(), Pages::new(1));
        tracing::subscriber::set_global_default(Counting).unwrap();
        ask(&cache, &pages, 0);
        assert!(EVENTS.load(Relaxed) > 0);
    }
    assert_has(&printed_by(subscribes_late, &[("MRCACHE_LOG", "debug")]), "debug: miss");
}
