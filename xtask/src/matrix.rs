//! `cargo xtask matrix`: every scenario under every monitor set, allocator and registrar.

mod grid;

use crate::shell::{self, cargo, root, target_dir, tools_dir};
use crate::{guest, missing};
use anyhow::{Context, Result, anyhow, bail, ensure};
use grid::Grid;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub const USAGE: &str = "\
usage: cargo xtask matrix [PART...] [FILTER NAME,...]... [--kernel VERSION] [--write]

Parts (all by default; with a filter, `host`):
  host       the scenarios on this machine: io_uring, and verbs if there is an RDMA device
  guest      the scenarios in the emulated guest, on Linux 6.1 or --kernel: verbs, under glibc
  table      compare docs/coverage.md with the rules, or with --write rewrite its table
  features   build mrcache with each feature alone, with none and with all
  gpu        the GPU scenarios
  platforms  other processors and C libraries

What needs a tool that this machine lacks is skipped and listed. In CI that is a failure.

Filters: --scenario, --registrar, --allocator, --monitors
  cargo xtask matrix --scenario munmap,guard/libc --monitors strict --allocator jemalloc";

const PARTS: [&str; 6] = ["host", "guest", "table", "features", "gpu", "platforms"];
const FEATURES: [&str; 5] = ["memhooks", "uffd", "ucx", "cuda", "hip"];
const TABLE_MARK: &str = "<!-- `cargo xtask matrix --write` writes the rest of this page. -->\n";

pub fn run(args: &[String]) -> Result<()> {
    let (mut parts, mut filters, mut write) = (Vec::new(), Vec::new(), false);
    let mut kernel = guest::Kernel::DEFAULT;
    let mut args = args.iter().map(String::as_str);
    while let Some(arg) = args.next() {
        match arg {
            "--write" => write = true,
            "--kernel" => kernel = guest::Kernel::named(args.next().unwrap_or_default())?,
            "--scenario" | "--registrar" | "--allocator" | "--monitors" => {
                filters.extend([arg, args.next().with_context(|| format!("{arg} needs a name"))?]);
            }
            _ if PARTS.contains(&arg) => parts.push(arg),
            _ => bail!("`{arg}` is neither a part nor a filter\n{USAGE}"),
        }
    }
    if parts.is_empty() && !write {
        parts = if filters.is_empty() { PARTS.into() } else { vec!["host"] };
    }
    if write {
        parts.push("table");
    }

    let program = build_conformance()?;
    let mut grid = Grid::new(missing::is_ci());
    for part in PARTS.into_iter().filter(|part| parts.contains(part)) {
        eprintln!("{part}:");
        match part {
            "host" => grid.add_cells(part, &shell::read(&mut on_host(&program, &filters))?)?,
            "guest" => match guest::read_under(kernel, &in_guest(&program, &filters)) {
                Ok(cells) => grid.add_cells(part, &cells)?,
                Err(error) => grid.add_check("the scenarios in the guest", Err(error)),
            },
            "table" => grid.add_check("docs/coverage.md", table(&program, write)),
            "features" => features(&mut grid),
            "gpu" => gpu(&mut grid),
            _ => grid.add_check("the other platforms", crate::platforms::run(&[])),
        }
    }
    print!("{grid}");
    ensure!(grid.surprises() == 0, "{} surprises", grid.surprises());
    Ok(())
}

/// Builds the program that runs the scenarios and the soaks. It is optimised, as what users run is.
pub fn build_conformance() -> Result<PathBuf> {
    shell::run(cargo().args(["build", "--quiet", "--release", "--package", "conformance"]))?;
    Ok(target_dir().join("release/conformance"))
}

fn on_host(program: &Path, filters: &[&str]) -> Command {
    let has_device = fs::read_dir("/dev/infiniband").is_ok_and(|mut files| files.next().is_some());
    let mut command = Command::new(program);
    with_ucx(&mut command).arg("run").args(filters);
    if !has_device && !filters.contains(&"--registrar") {
        command.args(["--registrar", "uring"]);
    }
    command
}

/// Emulation is slow, so by default it runs what only it can: verbs, under glibc.
fn in_guest(program: &Path, filters: &[&str]) -> Command {
    let mut command = Command::new("sh");
    // At fixed addresses, the emulator need not translate each process's code anew.
    let settings = "echo 16 >/proc/sys/vm/nr_hugepages; echo 0 >/proc/sys/kernel/randomize_va_space
        case $(uname -r) in 5.10.*) echo 1 >/proc/sys/vm/unprivileged_userfaultfd; esac";
    command.args(["-ec", &format!(r#"{settings}; exec "$0" run "$@""#)]);
    with_ucx(&mut command).arg(program).args(filters);
    let sets = "default,no-uffd,no-hooks,memhooks,uffd,memhooks+uffd,strict,manual";
    for default in [["--registrar", "verbs"], ["--allocator", "glibc"], ["--monitors", sets]] {
        if !filters.contains(&default[0]) {
            command.args(default);
        }
    }
    command
}

/// Points to the UCX that CI installs, unless the caller has named another.
fn with_ucx(command: &mut Command) -> &mut Command {
    let installed = || tools_dir().join("ucx/lib/libucs.so.0").into();
    command.env("TESTKIT_UCS", env::var_os("TESTKIT_UCS").unwrap_or_else(installed))
}

fn table(program: &Path, write: bool) -> Result<()> {
    let path = root().join("docs/coverage.md");
    let page = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
    let (prose, written) = page.split_once(TABLE_MARK).context("the table's mark is missing")?;
    let table = shell::read(Command::new(program).arg("table"))?;
    if write {
        return Ok(fs::write(&path, [prose, TABLE_MARK, &table].concat())?);
    }
    ensure!(written == table, "the table is out of date: run `cargo xtask matrix --write`");
    Ok(())
}

fn features(grid: &mut Grid) {
    let mut check = |title: &str, choice: &[&str]| {
        eprintln!("  {title}");
        let mut command = cargo();
        command.args(["clippy", "--quiet", "--package", "mrcache", "--no-default-features"]);
        grid.add_check(title, shell::run(command.args(choice).args(["--", "-D", "warnings"])));
    };
    check("mrcache with no feature", &[]);
    for feature in FEATURES {
        check(&format!("mrcache with only {feature}"), &["--features", feature]);
    }
    check("mrcache with all features", &["--all-features"]);
}

fn gpu(grid: &mut Grid) {
    let rows = match crate::gpu::grid() {
        Ok(rows) => rows,
        Err(error) => return grid.add_check("the GPU scenarios", Err(error)),
    };
    for crate::gpu::Row { driver, passed, failed, skipped } in rows {
        let result = if failed == 0 { Ok(()) } else { Err(anyhow!("{failed} failed")) };
        grid.add_check(
            &format!("{driver}: {passed} GPU scenarios passed, {skipped} skipped"),
            result,
        );
    }
}
