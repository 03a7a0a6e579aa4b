//! Programs of the kind that users write, on the stand-in drivers.

use super::standins::{ON_AMD, StandIns, cc, cuda_headers, installed, out_dir};
use crate::guest;
use crate::install::Install;
use crate::shell::{self, cargo, root, target_dir};
use anyhow::{Result, ensure};
use std::env;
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

/// The beliefs that need a NIC, on Soft-RoCE and by the same route as the example.
pub fn nic_beliefs(standins: &StandIns) -> Result<()> {
    let names = ["charges-peer-memory", "recovers-from-full-bar1", "names-lacking-rights"];
    let mut command = Command::new(super::build()?);
    command.arg("cuda").args(names.map(|name| format!("nic-{name}")));
    command.env("LD_LIBRARY_PATH", &standins.cuda).env("STANDIN_PEER_MEMORY", "1");
    let output = guest::read(&command)?;
    print!("{output}");
    ensure!(output.contains("3 passed, 0 failed"), "a belief about NICs was not tried");
    Ok(())
}

pub fn c_test(standins: &StandIns) -> Result<()> {
    let (prefix, debug, libraries_only) = (out_dir("libmrcache")?, true, true);
    let prefix = Install { prefix, debug, libraries_only, ..Install::default() }.run()?;
    for (name, driver, headers, flags) in [
        ("CUDA", &standins.cuda, cuda_headers()?, &["-lcuda"][..]),
        ("HIP 6", &standins.hip6, installed("hip6-headers")?, &["-lamdhip64", ON_AMD]),
    ] {
        let program = driver.join("device-test");
        let libraries = env::join_paths([driver, &prefix.join("lib")])?;
        let mut compile = cc();
        compile
            .current_dir(root())
            .args(["testing/mrcache-gpu-check/c/device.c", "-Itesting/mrcache-ctest/include"]);
        compile.arg("-I").arg(prefix.join("include")).arg("-isystem").arg(headers);
        compile.arg("-L").arg(driver).arg("-L").arg(prefix.join("lib"));
        compile.env("LD_LIBRARY_PATH", &libraries);
        shell::run(compile.args(flags).args(["-lmrcache", "-o"]).arg(&program))?;

        let start = |args: &[&str]| {
            let mut command = Command::new("timeout");
            shell::read(
                command.arg("120").arg(&program).args(args).env("LD_LIBRARY_PATH", &libraries),
            )
        };
        let cases = start(&[])?;
        ensure!(!cases.is_empty(), "{} has no cases", program.display());
        cases.lines().try_for_each(|case| start(&[case]).map(drop))?;
        println!("{name} stand-in, from C: {} passed", cases.lines().count());
    }
    Ok(())
}
