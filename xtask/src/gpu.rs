//! `cargo xtask gpu`: builds `gpu-check`, and runs it on every driver that needs no GPU.

mod programs;
mod standins;

pub use standins::cuda as cuda_standin;

use crate::shell::{self, cargo, target_dir};
use anyhow::{Context, Result, bail, ensure};
use standins::{StandIns, installed, link, out_dir};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const USAGE: &str =
    "usage: cargo xtask gpu [check [NAME...] | build | grid | link | c | example | nic]

  check    runs the scenarios on this machine's GPU
  build    only builds target/gpu/gpu-check, to copy to a machine with a GPU
  grid     runs them on the stand-in drivers, and on the real libraries with no device
  link     tests the `link` features
  c        tests device pointers through the C library
  example  runs the example on a stand-in, in the guest with Soft-RoCE
  nic      tries the beliefs about NICs there

With no argument, does the last five, which need no GPU.";

/// The number of beliefs that are tried only in the guest.
const NEED_NIC: usize = 3;
const MAX_SIZE: u64 = 20_000_000;

/// The result of the scenarios on one driver.
pub struct Row {
    pub driver: String,
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

pub fn run(args: &[String]) -> Result<()> {
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            let standins = standins::build()?;
            conclude(&grid_on(&standins)?)?;
            conclude(&linked(&standins)?)?;
            programs::c_test(&standins)?;
            programs::example(&standins)?;
            programs::nic_beliefs(&standins)
        }
        ["check", ref names @ ..] => shell::run(Command::new(build()?).args(names)),
        ["build"] => build().map(|program| println!("{}", program.display())),
        ["grid"] => conclude(&grid()?),
        ["link"] => conclude(&linked(&standins::build()?)?),
        ["c"] => programs::c_test(&standins::build()?),
        ["example"] => programs::example(&standins::build()?),
        ["nic"] => programs::nic_beliefs(&standins::build()?),
        _ => bail!("{USAGE}"),
    }
}

/// Runs every scenario on the stand-ins, and those for a missing device on the real libraries.
pub fn grid() -> Result<Vec<Row>> {
    grid_on(&standins::build()?)
}

/// Links with glibc 2.17 if that is installed, so that the program runs on any cluster.
fn build() -> Result<PathBuf> {
    let mut command = cargo();
    command.args(["rustc", "--quiet", "--release", "-p", "mrcache-gpu-check", "--"]);
    match (installed("glibc-2.17/x86_64-conda-linux-gnu/sysroot"), installed("libgcc/lib")) {
        (Ok(sysroot), Ok(libgcc)) => {
            let libc = sysroot.join("usr/lib64");
            for (flag, dir) in
                [("--sysroot=", &sysroot), ("-B", &libc), ("-L", &libc), ("-L", &libgcc)]
            {
                command.arg(format!("-Clink-arg={flag}{}", dir.display()));
            }
        }
        _ => eprintln!("note: gpu-check will need a glibc as new as this machine's"),
    }
    shell::run(&mut command)?;
    let program = out_dir("")?.join("gpu-check");
    let size = fs::copy(target_dir().join("release/gpu-check"), &program)?;
    ensure!(size < MAX_SIZE, "gpu-check has grown to {size} bytes");
    Ok(program)
}

/// One driver, and what must be said of it.
struct Case {
    name: &'static str,
    vendor: &'static str,
    /// The search path.
    libraries: PathBuf,
    /// The words that name what is missing, if something is.
    missing: Option<&'static str>,
    /// The scenarios that it cannot run, although it has a device.
    skips: usize,
}

fn cases(standins: &StandIns) -> Result<Vec<Case>> {
    let stub = out_dir("stub")?;
    let real_stub = installed("cuda/targets/x86_64-linux/lib/stubs/libcuda.so")?;
    link(&real_stub, &stub.join("libcuda.so"))?;
    link(&real_stub, &stub.join("libcuda.so.1"))?;
    // Debian's HIP is always in the search path, unless files that are no libraries come first.
    let nothing = out_dir("nothing")?;
    for name in ["libamdhip64.so", "libamdhip64.so.5", "libcuda.so.1"] {
        fs::write(nothing.join(name), "")?;
    }
    let case = |name, vendor, libraries: &Path, missing, skips| Case {
        name,
        vendor,
        libraries: libraries.into(),
        missing,
        skips,
    };
    let debian = Path::new("/usr/lib/x86_64-linux-gnu");
    let both = std::env::join_paths([&standins.cuda, &standins.hip6])?;
    Ok(vec![
        // It maps no host memory.
        case("CUDA stand-in", "cuda", Path::new(&both), None, NEED_NIC + 1),
        // ROCm 5.2 exports no dma-buf, orders no copies, and does not tell mappings apart.
        case("HIP 5 stand-in", "hip", &standins.hip5, None, NEED_NIC + 13),
        case("HIP 6 stand-in", "hip", &standins.hip6, None, NEED_NIC),
        case("CUDA, no library", "cuda", &nothing, Some("no CUDA library"), 0),
        case("CUDA, NVIDIA's stub", "cuda", &stub, Some("NVIDIA's stub library"), 0),
        case("HIP, no library", "hip", &nothing, Some("no HIP library"), 0),
        case("HIP 5, no device", "hip", debian, Some("no HIP device"), 0),
        case("HIP 6, no device", "hip", &installed("hip6/lib")?, Some("no HIP device"), 0),
    ])
}

fn grid_on(standins: &StandIns) -> Result<Vec<Row>> {
    let (program, mut rows) = (build()?, Vec::new());
    for case in cases(standins)? {
        rows.push(check(&program, &case, "auto")?);
        if case.missing.is_none() {
            rows.push(check(&program, &case, &format!("uffd+{}", case.vendor))?);
        }
    }
    Ok(rows)
}

/// Links each vendor's real library, and runs on that and on the stand-in of the same name.
fn linked(standins: &StandIns) -> Result<Vec<Row>> {
    let sdk = out_dir("sdk")?;
    link(&out_dir("stub")?, &sdk.join("lib64"))?;
    let (cases, mut rows) = (cases(standins)?, Vec::new());
    for (vendor, library, names) in [
        ("cuda", "libcuda.so.1", ["CUDA stand-in", "CUDA, NVIDIA's stub"]),
        ("hip", "libamdhip64.so.5", ["HIP 5 stand-in", "HIP 5, no device"]),
    ] {
        let with_sdk = |verb| {
            let mut command = cargo();
            command.env("CUDA_LIBRARY_PATH", &sdk).env("HIP_PATH", "/usr");
            command.args([verb, "--quiet", "-p", "mrcache-gpu-check", "--features"]);
            command.arg(format!("link-{vendor}"));
            command
        };
        shell::run(with_sdk("clippy").args(["--", "-D", "warnings"]))?;
        shell::run(&mut with_sdk("build"))?;
        let program = sdk.join(format!("gpu-check-{vendor}"));
        fs::copy(target_dir().join("debug/gpu-check"), &program)?;
        let needs = shell::read(Command::new("readelf").arg("-d").arg(&program))?;
        ensure!(needs.contains(library), "the `link` feature did not link {library}");
        for case in cases.iter().filter(|case| names.contains(&case.name)) {
            let row = check(&program, case, "auto")?;
            rows.push(Row { driver: format!("{}, linked", row.driver), ..row });
        }
    }
    Ok(rows)
}

/// Runs the harmless scenarios, and then those that must be named.
fn check(program: &Path, case: &Case, monitors: &str) -> Result<Row> {
    let help =
        shell::read(Command::new(program).arg("--help").env("LD_LIBRARY_PATH", &case.libraries))?;
    let warned = help.lines().skip_while(|line| !line.starts_with("WARNING")).skip(1);
    let harmful: Vec<_> = warned.filter_map(|line| line.split_whitespace().next()).collect();
    ensure!(!harmful.is_empty(), "gpu-check warns of no scenario:\n{help}");
    let (mut counts, mut text, mut has_status) = ([0; 3], String::new(), true);
    for names in [&[][..], &harmful] {
        let (status, said, found) = run_scenarios(program, case, monitors, names)?;
        has_status &= status == Some(if case.missing.is_some() { 77 } else { 0 });
        counts = std::array::from_fn(|n| counts[n] + found[n]);
        text += &said;
    }
    let [passed, mut failed, skipped] = counts;
    let is_as_expected = case.missing.map_or(skipped == case.skips, |words| text.contains(words));
    let driver = match monitors {
        "auto" => case.name.to_owned(),
        _ => format!("{}, {monitors}", case.name),
    };
    if !(has_status && is_as_expected) {
        println!("{driver} did not give what it should:\n{text}");
        failed = failed.max(1);
    }
    Ok(Row { driver, passed, failed, skipped })
}

/// The exit status, the output, and how many scenarios passed, failed and were skipped.
fn run_scenarios(
    program: &Path,
    case: &Case,
    monitors: &str,
    names: &[&str],
) -> Result<(Option<i32>, String, [usize; 3])> {
    let mut command = Command::new(program);
    command.arg(case.vendor).env("LD_LIBRARY_PATH", &case.libraries);
    match names {
        // The stand-ins then abort on whatever the GPU's other users would feel.
        [] => command.env("STANDIN_SHARED_NODE", "1"),
        _ => command.args(names),
    };
    let output = command.env("MRCACHE_MONITORS", monitors).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let summary = text.lines().last().unwrap_or_default();
    let counts: Vec<usize> = summary.split(' ').filter_map(|word| word.parse().ok()).collect();
    let counts = counts.try_into().ok().with_context(|| format!("{command:?} gave {output:?}"))?;
    Ok((output.status.code(), text.into_owned(), counts))
}

fn conclude(rows: &[Row]) -> Result<()> {
    for Row { driver, passed, failed, skipped } in rows {
        println!("{driver:<30} {passed:>2} passed, {failed} failed, {skipped:>2} skipped");
    }
    ensure!(rows.iter().all(|row| row.failed == 0), "a GPU scenario failed");
    Ok(())
}
