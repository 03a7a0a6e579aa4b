//! The program behind `cargo xtask matrix` and `cargo xtask soak`.

use conformance::{Cell, Length, Outcome, Soak, coverage_table, run_cells};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::{env, thread};

const USAGE: &str = "\
usage: conformance run [--scenario|--registrar|--allocator|--monitors NAME,...]...
       conformance cell SCENARIO REGISTRAR ALLOCATOR MONITORS
       conformance table
       conformance soak SECONDS ROUNDS [--load|--allocator|--monitors NAME,...]...
       conformance load SECONDS ROUNDS LOAD ALLOCATOR MONITORS";

fn main() -> ExitCode {
    let result = dispatch(&env::args().skip(1).collect::<Vec<_>>());
    result.inspect_err(|why| eprintln!("error: {why}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

fn dispatch(args: &[String]) -> Result<(), String> {
    let program = env::current_exe().map_err(|error| error.to_string())?;
    let length = |seconds: &str, rounds: &str| {
        let numbers = seconds.parse::<u32>().ok().zip(rounds.parse().ok()).ok_or(USAGE);
        numbers.map(|(seconds, rounds)| Length { seconds: seconds.into(), rounds })
    };
    match (args.first().map_or("", String::as_str), args.get(1..).unwrap_or_default()) {
        ("run", filters) => {
            let flags = ["--scenario", "--registrar", "--allocator", "--monitors"];
            run(&program, select(Cell::all().collect(), Cell::words, flags, filters)?);
        }
        ("cell", words) => Cell::named(words).ok_or(USAGE)?.run_here(),
        ("table", []) => print!("{}", coverage_table()),
        ("soak", [seconds, rounds, filters @ ..]) => {
            let flags = ["--load", "--allocator", "--monitors"];
            let soaks = select(Soak::all().collect(), Soak::words, flags, filters)?;
            soak(&program, &soaks, length(seconds, rounds)?)?;
        }
        ("load", [seconds, rounds, words @ ..]) => {
            let soak = Soak::all().find(|soak| soak.words() == words).ok_or(USAGE)?;
            soak.run_here(length(seconds, rounds)?);
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

/// The items that pass every filter. There is a flag for each of an item's words, and a
/// scenario's name without its route stands for all routes.
fn select<T, const N: usize>(
    items: Vec<T>,
    words: fn(&T) -> [String; N],
    flags: [&str; N],
    filters: &[String],
) -> Result<Vec<T>, String> {
    let mut wanted = Vec::new();
    for filter in filters.chunks(2) {
        let (Some(at), [flag, names]) = (flags.iter().position(|flag| *flag == filter[0]), filter)
        else {
            return Err(format!("a filter is one of {}, and a list of names", flags.join(", ")));
        };
        let known: BTreeSet<_> = items.iter().map(|item| words(item)[at].clone()).collect();
        if let Some(name) = names.split(',').find(|name| !known.iter().any(|word| is(word, name))) {
            return Err(format!(
                "{flag} `{name}` is not one of {}",
                Vec::from_iter(known).join(", ")
            ));
        }
        wanted.push((at, names));
    }
    let passes = |item: &T| {
        wanted.iter().all(|(at, names)| names.split(',').any(|name| is(&words(item)[*at], name)))
    };
    let chosen: Vec<T> = items.into_iter().filter(passes).collect();
    if chosen.is_empty() { Err("nothing passes all of the filters".into()) } else { Ok(chosen) }
}

fn is(word: &str, name: &str) -> bool {
    word == name || word.split('/').next() == Some(name)
}

/// Prints a line for each cell: its number and words, what was expected, what happened, and why.
fn run(program: &Path, cells: Vec<Cell>) {
    let (total, mut done) = (cells.len(), 0);
    run_cells(program, cells.into_iter(), |number, finding| {
        println!("{number}\t{finding}");
        done += 1;
        if done * 10 / total > (done - 1) * 10 / total {
            eprintln!("  {done} of {total} cells");
        }
    });
}

/// The loads run in turn and share the time. The processes of one load run side by side.
fn soak(program: &Path, soaks: &[Soak], length: Length) -> Result<(), String> {
    let loads: Vec<_> = soaks.chunk_by(|a, b| a.load.name == b.load.name).collect();
    let length = Length { seconds: length.seconds.div_ceil(loads.len() as u64), ..length };
    let may_skip = env::var_os("CI").is_none_or(|ci| ci.is_empty());
    let run_one = |soak: &Soak| {
        let (outcome, detail) = soak.run(program, length);
        let is_good = outcome == soak.expected() || outcome == Outcome::Skipped && may_skip;
        let verdict = match outcome {
            _ if !is_good => format!("SURPRISE: {outcome}, not {}: {detail}", soak.expected()),
            Outcome::Stale => "stale, as the control must be".into(),
            _ => format!("{outcome}: {detail}"),
        };
        println!("  {:<12} {:<14} {verdict}", soak.allocator.name, soak.set.name);
        is_good
    };
    let mut surprises = 0;
    for load in loads {
        let Length { seconds, rounds } = length;
        println!("{}, for {seconds} s and at least {rounds} rounds:", load[0].load.name);
        thread::scope(|scope| {
            let runs: Vec<_> = load.iter().map(|soak| scope.spawn(|| run_one(soak))).collect();
            surprises += runs
                .into_iter()
                .map(|run| run.join())
                .filter(|run| !matches!(run, Ok(true)))
                .count();
        });
    }
    if surprises == 0 { Ok(()) } else { Err(format!("{surprises} surprises")) }
}
