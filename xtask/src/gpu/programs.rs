//! Programs of the kind that users write, on the stand-in drivers.

use super::standins::StandIns;
use crate::guest;
use crate::shell::{self, cargo, target_dir};
use anyhow::{Result, ensure};
use std::process::Command;

/// Soft-RoCE takes no dma-buf, so the stand-in's memory goes the way of peer memory.
pub fn example(standins: &StandIns) -> Result<()> {
    shell::run(cargo().args(["build", "--quiet", "--example", "host_and_device"]))?;
    let mut command = Command::new(target_dir().join("debug/examples/host_and_device"));
    command.env("LD_LIBRARY_PATH", &standins.cuda).env("STANDIN_PEER_MEMORY", "1");
    let output = guest::read(&command)?;
    print!("{output}");
    let (sends, addresses): (Vec<_>, Vec<_>) =
        output.lines().filter_map(|line| line.split_once(" memory at ")).unzip();
    let (host, cuda) =
        (["miss: sent host", "hit: sent host"], ["miss: sent CUDA", "hit: sent CUDA"]);
    ensure!(sends == [host, cuda, cuda].concat(), "the example did not miss and hit in turn");
    ensure!(addresses[2] == addresses[4], "the device address did not come back");
    Ok(())
}
