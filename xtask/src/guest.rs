//! `cargo xtask guest`: an emulated machine with Debian's kernel and a Soft-RoCE device.
//!
//! The guest sees this machine's files, so programs built here run there unchanged. What it
//! writes is discarded, and it has no network but its own: the device is `rxe0`, at 192.0.2.1.

mod job;
mod kernel;
mod machine;
mod packages;

pub use kernel::Kernel;

use anyhow::{Context, Result, bail, ensure};
use job::Job;
use std::io;
use std::process::Command;

pub const USAGE: &str = "\
usage: cargo xtask guest [OPTION]... -- COMMAND [ARG...]
       cargo xtask guest [OPTION]... --test [CARGO_TEST_ARG...] [-- TEST_ARG...]

The first form runs a command, and exits with its status. The second builds tests here and runs
them there, the ignored ones included.

Options:
  --kernel VERSION    the Linux to boot: 5.10, 6.1 (the default) or 6.12
  --timeout SECONDS   when to stop the guest (900 by default)";

const DEFAULT_TIMEOUT_SECONDS: u32 = 900;

pub fn run(mut args: &[String]) -> Result<()> {
    let (mut kernel, mut timeout) = (Kernel::DEFAULT, DEFAULT_TIMEOUT_SECONDS);
    while let [flag, value, rest @ ..] = args {
        match flag.as_str() {
            "--kernel" => kernel = Kernel::named(value)?,
            "--timeout" => {
                let seconds = value.parse().ok().filter(|&seconds| seconds > 0);
                timeout = seconds.context("--timeout takes a positive number of seconds")?;
            }
            _ => break,
        }
        args = rest;
    }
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
    match machine::boot(&job, kernel, timeout, &mut io::stdout())? {
        0 => Ok(()),
        status => std::process::exit(status.into()),
    }
}

/// As [`crate::shell::read`], in the guest. It keeps the command's directory and variables.
pub fn read(command: &Command) -> Result<String> {
    read_under(Kernel::DEFAULT, command)
}

/// As [`read`], under another kernel.
pub fn read_under(kernel: Kernel, command: &Command) -> Result<String> {
    let mut output = Vec::new();
    let status =
        machine::boot(&Job::command(command)?, kernel, 4 * DEFAULT_TIMEOUT_SECONDS, &mut output)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    ensure!(status == 0, "in the guest, {command:?} ended with status {status}:\n{output}");
    Ok(output)
}
