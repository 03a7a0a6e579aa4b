//! `cargo xtask guest`: an emulated machine with Debian's kernel and a Soft-RoCE device.
//!
//! The guest sees this machine's files, so programs built here run there unchanged. What it
//! writes is discarded, and it has no network but its own: the device is `rxe0`, at 192.0.2.1.

mod job;
mod machine;
mod packages;

use anyhow::{Context, Result, bail, ensure};
use job::Job;
use std::io;
use std::process::Command;

pub const USAGE: &str = "\
usage: cargo xtask guest [--timeout SECONDS] -- COMMAND [ARG...]
       cargo xtask guest [--timeout SECONDS] --test [CARGO_TEST_ARG...] [-- TEST_ARG...]

The first form runs a command, and exits with its status. The second builds tests here and runs
them there, the ignored ones included.";

const DEFAULT_TIMEOUT_SECONDS: u32 = 900;

pub fn run(args: &[String]) -> Result<()> {
    let (timeout, args) = match args {
        [flag, seconds, rest @ ..] if flag == "--timeout" => {
            let seconds = seconds.parse().ok().filter(|&seconds| seconds > 0);
            (seconds.context("--timeout takes a positive number of seconds")?, rest)
        }
        _ => (DEFAULT_TIMEOUT_SECONDS, args),
    };
    let job = match args {
        [flag, program, rest @ ..] if flag == "--" => {
            Job::command(Command::new(program).args(rest))
        }
        [flag, rest @ ..] if flag == "--test" => {
            let mut parts = rest.splitn(2, |arg| arg == "--");
            Job::tests(parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
        }

        _ => bail!("{USAGE}"),
    }?;
    match machine::boot(&job, timeout, &mut io::stdout())? {
        0 => Ok(()),
        status => std::process::exit(status.into()),
    }
}

/// As [`crate::shell::read`], in the guest. It keeps the command's directory and variables.
#[allow(dead_code, reason = "for the other tasks")]
pub fn read(command: &Command) -> Result<String> {
    let mut output = Vec::new();
    let status = machine::boot(&Job::command(command)?, DEFAULT_TIMEOUT_SECONDS, &mut output)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    ensure!(status == 0, "in the guest, {command:?} ended with status {status}:\n{output}");
    Ok(output)
}
