#![doc = include_str!("../README.md")]

mod json;
mod report;
mod summary;
mod text;

use mrcache::Config;
use report::Report;
use std::io::{self, Write};
use std::process::ExitCode;

const HELP: &str = "\
Says which of mrcache's monitors and registrars work on this machine, why the others do not,
and which settings are in force.

Usage: mrcache-info [--json] [--load LIBRARY]... [KEY=VALUE,...]
       mrcache-info --summary FILE...

Arguments:
  KEY=VALUE,...  Options as a program would pass them. They override the MRCACHE_<KEY> variables.

Options:
      --json          Print one JSON object
      --load LIBRARY  Load a library first, to see what the monitors make of its code
      --summary       Add up the reports that a job has written under MRCACHE_REPORT=NAME.json
  -h, --help          Print this help
  -V, --version       Print the version

Exit status: 0 if a cache opens with these settings, 1 if not, 2 for a bad argument or variable.

Run it as the user, and in the container or batch job, in which the program will run.
";

fn main() -> ExitCode {
    let printed =
        run().and_then(|(output, status)| match io::stdout().write_all(output.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(format!("cannot write the report: {error}"))
            }
            _ => Ok(status),
        });
    printed.unwrap_or_else(|why| {
        let _ = writeln!(io::stderr(), "mrcache-info: {why}");
        ExitCode::from(2)
    })
}

fn run() -> Result<(String, ExitCode), String> {
    let (mut as_json, mut options) = (false, Vec::new());
    let mut arguments = std::env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        match &*argument.to_string_lossy() {
            "-h" | "--help" => return Ok((HELP.into(), ExitCode::SUCCESS)),
            "-V" | "--version" => {
                let version = format!("mrcache-info {}\n", env!("CARGO_PKG_VERSION"));
                return Ok((version, ExitCode::SUCCESS));
            }
            "--summary" if as_json || !options.is_empty() => {
                return Err("--summary takes only files; try --help".into());
            }
            "--summary" => {
                return Ok((summary::render(&arguments.collect::<Vec<_>>())?, ExitCode::SUCCESS));
            }
            "--json" => as_json = true,
            "--load" => {
                let name = arguments.next().ok_or("--load needs the name or path of a library")?;
                // SAFETY: the user has asked for the library's constructors to run.
                let library = unsafe { libloading::Library::new(name) };
                std::mem::forget(library.map_err(|why| why.to_string())?);
            }
            flag if flag.starts_with('-') => {
                return Err(format!("unknown flag `{}`; try --help", flag.escape_debug()));
            }
            option => options.push(option.to_owned()),
        }
    }
    let config = Config::from_env().and_then(|config| config.with_options(&options.join(",")));
    let report = Report::gather(config.map_err(|error| error.to_string())?);
    let output = if as_json { json::render(&report) } else { text::render(&report) };
    Ok((output, if report.cache.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }))
}
