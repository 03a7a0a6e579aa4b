//! `cargo xtask platforms [PLATFORM...] [-- TEST...]`: the hooks' tests, and a cache on top of
//! them, on other processors and C libraries.

mod build;
mod table;

pub use build::glibc_flags;

use crate::missing::{self, Missing};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::thread;
use table::{PLATFORMS, Platform};

/// The groups of tests, which are the grid's rows.
const GROUPS: &[&str] = &[
    "arch::tests::sites",
    "arch::tests::objdump",
    "arch::tests::registers",
    "arch::tests::native",
    "arch::tests::foreign",
    "arch::tests::words",
    "own_calls",
    "hook::known",
    "events",
    "forks",
    "harmless",
    "install",
    "patchers",
    "libraries",
    "refusals",
    "no_memory",
    "cache",
];

/// How long one program's tests may take on one platform.
const DEADLINE: &str = "15m";

/// Whether each test passed, by name.
type Results = BTreeMap<String, bool>;

pub const USAGE: &str = "usage: cargo xtask platforms [PART-OF-A-NAME...] [-- TEST...]";

pub fn run(args: &[String]) -> Result<()> {
    let mut parts = args.splitn(2, |arg| arg == "--");
    let (names, tests) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let matches = |platform: &Platform, name: &String| platform.name.contains(name.as_str());
    if let Some(name) = names.iter().find(|name| !PLATFORMS.iter().any(|one| matches(one, name))) {
        let known: Vec<_> = PLATFORMS.iter().map(|platform| platform.name).collect();
        bail!("no platform matches `{name}`; there are {}", known.join(", "));
    }
    let chosen = PLATFORMS
        .iter()
        .filter(|platform| names.is_empty() || names.iter().any(|name| matches(platform, name)));

    let (mut columns, mut surprises, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    for (platform, outcome) in test_all(chosen, tests) {
        let results = outcome.unwrap_or_else(|error| {
            let list = if missing::is_missing(&error) { &mut skipped } else { &mut surprises };
            list.push(format!("{}: {error:#}", platform.name));
            Results::new()
        });
        let failed = results.iter().filter(|(_, passed)| !**passed);
        surprises.extend(failed.map(|(test, _)| format!("{}: {test} failed", platform.name)));
        columns.push((platform, results));
    }
    print_grid(&columns);
    ensure!(surprises.is_empty(), "\n{}", surprises.join("\n"));
    ensure!(skipped.is_empty(), Missing(format!("not run:\n  {}", skipped.join("\n  "))));
    Ok(())
}

/// An emulator keeps only one processor busy, so the native platforms are tested meanwhile.
fn test_all<'a>(
    platforms: impl Iterator<Item = &'a Platform>,
    filters: &[String],
) -> Vec<(&'a Platform, Result<Results>)> {
    let (native, emulated) = platforms.partition(|platform| platform.runner().is_empty());
    let in_turn = |platforms: Vec<&'a Platform>| -> Vec<(&'a Platform, Result<Results>)> {
        platforms.into_iter().map(|platform| (platform, test(platform, filters))).collect()
    };
    thread::scope(|scope| {
        let emulated = scope.spawn(|| in_turn(emulated));
        let mut all = in_turn(native);
        all.extend(emulated.join().expect("testing does not panic"));
        all
    })
}

fn test(platform: &Platform, filters: &[String]) -> Result<Results> {
    eprintln!("testing on {}", platform.name);
    if let Some(emulator) = platform.runner().first() {
        missing::program(emulator, "platforms")?;
    }
    let mut results = Results::new();
    for program in platform.build.test_programs()? {
        results.extend(run_program(platform, &program, filters)?);
    }
    ensure!(!results.is_empty(), "no test ran");
    if let Some(test) = results.keys().find(|test| !GROUPS.iter().any(|row| is_in(row, test))) {
        bail!("{test} belongs to no row of the grid");
    }
    Ok(results)
}

fn run_program(platform: &Platform, program: &Path, filters: &[String]) -> Result<Results> {
    let runner = platform.runner();
    // Not every test has a watchdog, and an emulator may hang outside the test that it runs.
    let mut command = Command::new("timeout");
    command.args(["--verbose", "--signal=KILL", DEADLINE]).args(&runner).arg(program);
    command.args(filters).env("TESTKIT_RUNNER", runner.join(" "));
    for (test, _) in platform.left_out.iter().copied().flatten() {
        command.args(["--skip", test]);
    }
    // Whatever cannot run is listed with its reason, so any other skip is a failure.
    command.env("CI", "true").env("RUST_BACKTRACE", "0").env_remove("RUST_TEST_NOCAPTURE");
    platform.prepare(&mut command)?;
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let results: Results = text
        .lines()
        .filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
        .map(|(test, verdict)| (test.to_owned(), verdict == "ok"))
        .collect();
    if !output.status.success() {
        eprintln!("{text}{}", String::from_utf8_lossy(&output.stderr));
        ensure!(results.values().any(|passed| !passed), "the tests ended with {}", output.status);
    }
    Ok(results)
}

fn is_in(group: &str, test: &str) -> bool {
    test.strip_prefix(group).is_some_and(|rest| rest.starts_with("::"))
}

/// A cell is the number of tests that passed, or `-` if none ran.
fn print_grid(columns: &[(&Platform, Results)]) {
    let print_row = |title: &str, cell: &dyn Fn(&Platform, &Results) -> String| {
        print!("{title:<10}");
        for (platform, results) in columns {
            print!(" {:>1$}", cell(platform, results), platform.name.len().max(8));
        }
        println!();
    };
    print_row("", &|platform, _| platform.name.into());
    print_row("", &|platform, _| {
        if platform.runner().is_empty() { "native" } else { "emulated" }.into()
    });
    for group in GROUPS {
        print_row(group.rsplit("::").next().unwrap_or(group), &|_, results| {
            let verdicts: Vec<_> = results.iter().filter(|(test, _)| is_in(group, test)).collect();
            match verdicts.iter().filter(|(_, passed)| !**passed).count() {
                _ if verdicts.is_empty() => "-".into(),
                0 => format!("{} ok", verdicts.len()),
                failed => format!("{failed} FAILED"),
            }
        });
    }
    let mut notes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (platform, _) in columns {
        for note in platform.left_out.iter().copied().flatten() {
            notes.entry(note).or_default().push(platform.name);
        }
    }
    for ((test, why), platforms) in notes {
        println!("skipped `{test}` on {}: {why}", platforms.join(", "));
    }
}
