//! Runs the GPU scenarios on whatever drivers this machine has, each in a process of its own.

mod gpu;
mod recorder;
mod rig;
mod scenarios;
mod standin;
mod vendor;

use anyhow::{Context, Result, bail};
use rig::Skip;
use scenarios::{SCENARIOS, Scenario};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::thread;
use vendor::Vendor;

const USAGE: &str = "usage: gpu-check [cuda] [hip] [SCENARIO...]

Runs the scenarios, all of them by default, on the drivers in the library search path.
Exits with 0 if none failed, 1 if one did, and 77 if none failed but there was no GPU.";

/// The exit status for "could not run", as in Automake.
const SKIPPED: u8 = 77;
const WATCHDOG_SECONDS: u32 = 40;
const AT_ONCE: usize = 6;
/// Names the vendor and the scenario that a child is to run.
const CHILD: &str = "--child";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        ["-h" | "--help"] => {
            println!("{USAGE}\n\nscenarios:");
            SCENARIOS.iter().for_each(|scenario| println!("  {}", scenario.name));
            return ExitCode::SUCCESS;
        }
        [CHILD, ..] => select(&args[1..]).map(|(vendors, all)| run_here(vendors[0], all[0])),
        _ => select(&args).and_then(|(vendors, scenarios)| run_all(&vendors, &scenarios)),
    };
    result.map(ExitCode::from).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn select(names: &[&str]) -> Result<(Vec<Vendor>, Vec<&'static Scenario>)> {
    let (mut vendors, mut scenarios) = (Vec::new(), Vec::new());
    for &name in names {
        if let Some(vendor) = Vendor::ALL.into_iter().find(|vendor| vendor.name() == name) {
            vendors.push(vendor);
        } else if let Some(scenario) = SCENARIOS.iter().find(|scenario| scenario.name == name) {
            scenarios.push(scenario);
        } else {
            bail!("`{name}` is neither a vendor nor a scenario: see `gpu-check --help`");
        }
    }
    if vendors.is_empty() {
        vendors.extend(Vendor::ALL);
    }
    if scenarios.is_empty() {
        scenarios.extend(SCENARIOS);
    }
    Ok((vendors, scenarios))
}

fn run_here(vendor: Vendor, scenario: &Scenario) -> u8 {
    // SAFETY: no preconditions. The signal ends a scenario that hangs.
    unsafe { libc::alarm(WATCHDOG_SECONDS) };
    let Err(error) = scenario.run(vendor) else { return 0 };
    println!("{error:#}");
    if error.is::<Skip>() { SKIPPED } else { 1 }
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed,
    Failed,
    Skipped,
}

/// Runs a scenario in a child, and returns what it printed.
fn run_apart(vendor: Vendor, scenario: &Scenario) -> Result<(Outcome, String)> {
    let output = Command::new(std::env::current_exe()?)
        .args([CHILD, vendor.name(), scenario.name])
        .output()
        .context("cannot start a scenario")?;
    let mut said = String::from_utf8_lossy(&output.stdout).into_owned();
    let outcome = match output.status.code() {
        Some(0) => Outcome::Passed,
        Some(code) if code == SKIPPED.into() => Outcome::Skipped,
        _ => Outcome::Failed,
    };
    if outcome == Outcome::Failed {
        said += &String::from_utf8_lossy(&output.stderr);
        match output.status.signal() {
            Some(libc::SIGALRM) => said += &format!("hung for {WATCHDOG_SECONDS} s"),
            Some(_) => said += &output.status.to_string(),
            None => {}
        }
    }
    // A scenario that fails each allocation in turn says how far it has come.
    let is_progress = |line: &&str| outcome == Outcome::Passed && line.starts_with("failing alloc");
    let lines: Vec<_> = said.trim().lines().filter(|line| !is_progress(line)).collect();
    Ok((outcome, lines.join("\n             ")))
}

fn print_outcome(scenario: &Scenario, outcome: Outcome, said: &str) {
    let word = match outcome {
        Outcome::Passed if scenario.is_belief() => "holds",
        Outcome::Failed if scenario.is_belief() => "WRONG",
        Outcome::Passed => "passed",
        Outcome::Failed => "FAILED",
        Outcome::Skipped => "skipped",
    };
    println!("  {word:<8} {}", scenario.name);
    if !said.is_empty() {
        println!("             {said}");
    }
}

fn run_all(vendors: &[Vendor], scenarios: &[&Scenario]) -> Result<u8> {
    let (mut results, mut found_gpu) = (Vec::new(), false);
    for &vendor in vendors {
        let (driver, about) = run_apart(vendor, &SCENARIOS[0])?;
        println!("{}: {about}", vendor.name());
        found_gpu |= driver == Outcome::Passed;
        let has_gpu = driver != Outcome::Skipped;
        let run = |scenario: &Scenario| match scenario.needs_gpu() {
            true if !has_gpu => Ok((Outcome::Skipped, "no GPU".to_owned())),
            _ => run_apart(vendor, scenario),
        };
        let chosen: Vec<_> = scenarios.iter().filter(|it| it.applies_to(vendor, has_gpu)).collect();
        // Most of a scenario's time goes into starting the driver, so several run at once.
        let groups = chosen.chunk_by(|left, right| !left.is_alone && !right.is_alone);
        for batch in groups.flat_map(|group| group.chunks(AT_ONCE)) {
            thread::scope(|scope| {
                let runs: Vec<_> = batch.iter().map(|it| scope.spawn(|| run(it))).collect();
                batch.iter().zip(runs).try_for_each(|(scenario, run)| {
                    let (outcome, said) = run.join().expect("starting a child does not panic")?;
                    print_outcome(scenario, outcome, &said);
                    results.push(outcome);
                    anyhow::Ok(())
                })
            })?;
        }
    }
    let count = |outcome| results.iter().filter(|&&result| result == outcome).count();
    let failed = count(Outcome::Failed);
    if !found_gpu {
        println!("No GPU was found: only its absence has been checked.");
    }
    let (passed, skipped) = (count(Outcome::Passed), count(Outcome::Skipped));
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(match failed {
        0 if found_gpu => 0,
        0 => SKIPPED,
        _ => 1,
    })
}
