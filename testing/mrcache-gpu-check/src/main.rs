//! Runs the GPU scenarios on whatever drivers this machine has, each in a process of its own.

mod child;
mod gpu;
mod recorder;
mod rig;
mod scenarios;
mod standin;
mod vendor;

use anyhow::{Result, bail};
use child::End;
use rig::Skip;
use scenarios::{SCENARIOS, Scenario};
use std::io::Write;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use vendor::Vendor;

const USAGE: &str = "usage: gpu-check [cuda] [hip] [SCENARIO...]

Runs scenarios on the drivers in the library search path, one at a time, and ends within two minutes.
With none named it runs all that are harmless on a shared node. Each of those takes at most 512 MiB
of the first GPU's memory, besides a context.
Exits with 0 if none failed, 1 if one did or the time ran out, and 77 if there was no GPU.";

const WARNING: &str = "WARNING: these can disturb the GPU's other users, and run only when named:";

/// The exit status for "could not run", as in Automake.
const SKIPPED: u8 = 77;
/// The time for one scenario, and for all of them.
const EACH: Duration = Duration::from_secs(40);
const ALL: Duration = Duration::from_secs(115).saturating_sub(child::GRACE);
/// Names the vendor and the scenario that a child is to run.
const CHILD: &str = "--child";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        _ if args.iter().any(|arg| matches!(*arg, "-h" | "--help")) => {
            println!("{USAGE}\n\nharmless scenarios:");
            harmless().for_each(|scenario| println!("  {}", scenario.name));
            println!("\n{WARNING}");
            for Scenario { name, harm, .. } in SCENARIOS {
                harm.inspect(|harm| println!("  {name:<30} {harm}"));
            }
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

fn harmless() -> impl Iterator<Item = &'static Scenario> {
    SCENARIOS.iter().filter(|scenario| scenario.harm.is_none())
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
        scenarios.extend(harmless());
    }
    Ok((vendors, scenarios))
}

fn run_here(vendor: Vendor, scenario: &Scenario) -> u8 {
    // SAFETY: no preconditions. The signal ends a scenario that hangs after its parent has gone.
    unsafe { libc::alarm(2 * EACH.as_secs() as u32) };
    let Err(error) = scenario.run(vendor) else { return 0 };
    println!("{error:#}");
    if error.is::<Skip>() { SKIPPED } else { 1 }
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed,
    Failed,
    Skipped,
    OutOfTime,
}

/// Runs a scenario in a child, until `deadline` at the latest, and returns what it printed.
fn run_apart(vendor: Vendor, scenario: &Scenario, deadline: Instant) -> Result<(Outcome, String)> {
    let limit = EACH.min(deadline.saturating_duration_since(Instant::now()));
    if limit.is_zero() {
        return Ok((Outcome::OutOfTime, String::new()));
    }
    let mut command = Command::new(std::env::current_exe()?);
    let run = child::run(command.args([CHILD, vendor.name(), scenario.name]), limit)?;
    let (outcome, cause) = match run.end {
        End::Exited(status) => match status.code() {
            Some(0) => (Outcome::Passed, String::new()),
            Some(code) if code == SKIPPED.into() => (Outcome::Skipped, String::new()),
            Some(_) => (Outcome::Failed, run.stderr),
            None => (Outcome::Failed, format!("{}{status}", run.stderr)),
        },
        End::Killed if limit < EACH => (Outcome::OutOfTime, String::new()),
        End::Killed => (Outcome::Failed, format!("{}it hung for {limit:.0?}", run.stderr)),
        End::Unkillable(id) => {
            (Outcome::Failed, format!("{}it hung, and process {id} cannot be killed", run.stderr))
        }
    };
    let said = run.stdout + &cause;
    // A scenario that fails each allocation in turn says how far it has come.
    let is_progress = |line: &&str| outcome == Outcome::Passed && line.starts_with("failing alloc");
    let lines: Vec<_> = said.trim().lines().filter(|line| !is_progress(line)).collect();
    Ok((outcome, lines.join("\n      ")))
}

/// Prints the start of a line before the work, so that it shows what has brought a machine down.
fn announce(text: std::fmt::Arguments<'_>) -> Result<()> {
    print!("{text}");
    Ok(std::io::stdout().flush()?)
}

fn print_outcome(scenario: &Scenario, outcome: Outcome, said: &str) {
    let word = match outcome {
        Outcome::Passed if scenario.is_belief() => "holds",
        Outcome::Failed if scenario.is_belief() => "WRONG",
        Outcome::Passed => "passed",
        Outcome::Failed => "FAILED",
        Outcome::Skipped => "skipped",
        Outcome::OutOfTime => "out of time",
    };
    println!("{word}");
    if !said.is_empty() {
        println!("      {said}");
    }
}

fn run_all(vendors: &[Vendor], scenarios: &[&Scenario]) -> Result<u8> {
    let (mut results, mut found_gpu, deadline) = (Vec::new(), false, Instant::now() + ALL);
    for &vendor in vendors {
        announce(format_args!("{}: ", vendor.name()))?;
        let (driver, about) = run_apart(vendor, &SCENARIOS[0], deadline)?;
        println!("{about}");
        found_gpu |= driver == Outcome::Passed;
        let (has_gpu, mut left) = (driver != Outcome::Skipped, Vec::new());
        for scenario in scenarios.iter().filter(|it| it.applies_to(vendor, has_gpu)) {
            announce(format_args!("  {:<30} ", scenario.name))?;
            let (outcome, said) = match scenario.needs_gpu() {
                true if !has_gpu => (Outcome::Skipped, String::new()),
                _ => run_apart(vendor, scenario, deadline)?,
            };
            print_outcome(scenario, outcome, &said);
            left.extend((outcome == Outcome::OutOfTime).then_some(scenario.name));
            results.push(outcome);
        }
        if !left.is_empty() {
            println!(
                "The time ran out. For the rest: gpu-check {} {}",
                vendor.name(),
                left.join(" ")
            );
        }
    }
    let count = |outcome| results.iter().filter(|&&result| result == outcome).count();
    let (failed, late) = (count(Outcome::Failed), count(Outcome::OutOfTime));
    if !found_gpu {
        println!("No GPU was found: only its absence has been checked.");
    }
    let (passed, skipped) = (count(Outcome::Passed), count(Outcome::Skipped) + late);
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(match failed + late {
        0 if found_gpu => 0,
        0 => SKIPPED,
        _ => 1,
    })
}
