//! The program behind `cargo xtask matrix` and `cargo xtask soak`.

use conformance::{Cell, coverage_table, run_cells};
use std::process::ExitCode;
use std::{env, thread};

const USAGE: &str = "\
usage: conformance run [--scenario|--registrar|--allocator|--monitors NAME,...]...
       conformance cell SCENARIO REGISTRAR ALLOCATOR MONITORS
       conformance table";

/// In the order of a cell's words.
const FILTERS: [&str; 4] = ["--scenario", "--registrar", "--allocator", "--monitors"];

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let result = match args.split_first().map(|(command, rest)| (command.as_str(), rest)) {
        Some(("run", filters)) => select(filters).map(run),
        Some(("cell", words)) => Cell::named(words).map(|cell| cell.run_here()).ok_or(USAGE.into()),
        Some(("table", [])) => {
            print!("{}", coverage_table());
            Ok(())
        }
        _ => Err(USAGE.into()),
    };
    result
        .inspect_err(|why| eprintln!("error: {why}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The cells that pass every filter. A scenario's name without its route stands for all routes.
fn select(filters: &[String]) -> Result<Vec<Cell>, String> {
    let mut cells: Vec<Cell> = Cell::all().collect();
    for filter in filters.chunks(2) {
        let position = FILTERS.iter().position(|flag| *flag == filter[0]);
        let (Some(position), [flag, names]) = (position, filter) else {
            return Err(format!("a filter is one of {}, and a list of names", FILTERS.join(", ")));
        };
        let has = |cell: &Cell, name: &str| {
            let word = &cell.words()[position];
            word == name || word.split('/').next() == Some(name)
        };
        if let Some(name) = names.split(',').find(|name| !Cell::all().any(|cell| has(&cell, name)))
        {
            let mut known: Vec<_> =
                Cell::all().map(|cell| cell.words()[position].clone()).collect();
            known.sort();
            known.dedup();
            return Err(format!("{flag} `{name}` is not one of {}", known.join(", ")));
        }
        cells.retain(|cell| names.split(',').any(|name| has(cell, name)));
    }
    Ok(cells)
}

/// Prints a line for each cell: its number and words, what was expected, what happened, and why.
fn run(cells: Vec<Cell>) {
    let program = env::current_exe().expect("the program has a path");
    // Each job may need two hugetlb pages, and an ordinary user's jobs share one lock limit.
    let jobs = thread::available_parallelism().map_or(1, |cores| cores.get().min(2));
    let (total, mut done) = (cells.len(), 0);
    run_cells(&program, cells.into_iter(), jobs, |number, finding| {
        println!("{number}\t{finding}");
        done += 1;
        if done * 10 / total > (done - 1) * 10 / total {
            eprintln!("  {done} of {total} cells");
        }
    });
}
