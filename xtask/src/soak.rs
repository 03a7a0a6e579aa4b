//! `cargo xtask soak`: loads that run for as long as they are asked to, with every pin judged.

use crate::matrix::build_conformance;
use crate::shell;
use anyhow::{Context, Result, bail};
use std::process::Command;

pub const USAGE: &str = "\
usage: cargo xtask soak [--seconds N] [--rounds N] [--load|--allocator|--monitors NAME,...]...

Loads:
  allocators     four threads allocate, acquire, check and free, under each allocator
  rounds-libc    four threads map, acquire, check and unmap
  rounds-inline  the same with inline system calls
  idle           unmaps beside an idle cache: nothing grows, and freed memory is unpinned
  locked         every call under one lock, which other threads want in a fork's handler, in the
                 dynamic loader and in subscribers, while a library is loaded and unloaded
  mix            64 threads, short-lived threads, handles passed on, forks, signals, caches opened
                 and closed, and a registrar that fails: memory and descriptors stay flat

The loads run in turn, and share --seconds (default 60). Each runs under all of its monitor sets
at once, and goes on until each has done --rounds. `manual` is the control, and must go stale.

  cargo xtask soak --seconds 1200 --load mix
  cargo xtask soak --rounds 10000000 --load rounds-libc,rounds-inline --monitors uffd,strict";

/// Enough for everything that a load checks to have happened, however slow the machine is.
const LEAST_ROUNDS: u64 = 12_000;

pub fn run(args: &[String]) -> Result<()> {
    let (mut seconds, mut rounds, mut filters) = (None, None, Vec::new());
    for pair in args.chunks(2) {
        let number = || {
            let number = pair.get(1).and_then(|text| text.replace('_', "").parse::<u32>().ok());
            number.with_context(|| format!("{} takes a whole number", pair[0]))
        };
        match pair[0].as_str() {
            "--seconds" => seconds = Some(number()?),
            "--rounds" => rounds = Some(u64::from(number()?)),
            "--load" | "--allocator" | "--monitors" => filters.extend(pair),
            other => bail!("there is no option `{other}`\n{USAGE}"),
        }
    }
    let seconds = seconds.unwrap_or(if rounds.is_some() { 0 } else { 60 });
    let length = [seconds.into(), rounds.unwrap_or(0).max(LEAST_ROUNDS)].map(|n| n.to_string());
    shell::run(Command::new(build_conformance()?).arg("soak").args(length).args(filters))
}
