#![doc = include_str!("../README.md")]
// Rust's own `main` would ignore `SIGPIPE` and reopen closed streams, and the program would inherit that.
#![no_main]

#[deny(unsafe_code)]
mod environment;
#[deny(unsafe_code)]
mod failure;
#[deny(unsafe_code)]
mod program;
mod sys;

use failure::Failure;
use std::env;
use std::ffi::{OsString, c_int};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

const HELP: &str = "\
Runs an unmodified MPI, UCX or libfabric program on mrcache. Open MPI's registration cache is
replaced, and those of UCX and libfabric are told of every page that changes.

Usage: mrcache-run [--keep-freed] [--] PROGRAM [ARGUMENT...]
       mpirun -np 2 mrcache-run ./app
       srun mrcache-run python3 app.py

Options:
      --keep-freed  Have glibc's malloc keep freed blocks, so that their registrations can be used
                    again. The program's memory then never shrinks.
  -h, --help        Print this help
  -V, --version     Print the version

Variables:
  MRCACHE_REPORT  At exit, say what was cached and which setting would help: `stderr`, or a file
                  name in which %r stands for the rank, %p for the process ID and %h for the host.
                  A name that ends in .json gets JSON, which `mrcache-info --summary` adds up.
  MRCACHE_LOG     Print the library's events: error, warn, info or debug
  MRCACHE_<KEY>   Set an option, such as MRCACHE_MAX_BYTES=8G; mrcache-info lists them

Exit status: the program's own; or 127 if it is not found, 126 if it cannot be run or preloaded,
and 125 for a bad argument or variable, or a broken installation.
";

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    match run(&arguments) {
        Ok(text) => {
            let mut stdout = io::stdout();
            stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_or(1, |()| 0)
        }
        Err(failure) => {
            let _ = io::stderr().write_all(format!("mrcache-run: {failure}\n").as_bytes());
            failure.status()
        }
    }
}

/// Returns the text that an option asks for. Otherwise it returns only if the program did not start.
fn run(arguments: &[OsString]) -> Result<&'static str, Failure> {
    let (mut command, mut keeps_freed) = (arguments, false);
    while let [flag, rest @ ..] = command
        && flag.as_bytes().starts_with(b"-")
    {
        command = rest;
        match flag.as_bytes() {
            b"-h" | b"--help" => return Ok(HELP),
            b"-V" | b"--version" => {
                return Ok(concat!("mrcache-run ", env!("CARGO_PKG_VERSION"), "\n"));
            }
            b"--keep-freed" => keeps_freed = true,
            b"--" => break,
            _ => {
                let flag = flag.display();
                return Err(Failure::ours(format!("unknown option `{flag}`; try --help")));
            }
        }
    }
    let name = command.first().ok_or_else(|| Failure::ours("no program is given; try --help"))?;
    // A library in the program could only carry on without the setting.
    drop(mrcache::Config::from_env().map_err(Failure::ours)?);
    let path = program::find(name)?;
    program::check_preloadable(&path)?;
    let cause = sys::execute(&path, command, &environment::changes(keeps_freed)?);
    Err(Failure::cannot_run(format!("cannot run {}: {cause}", path.display())))
}
