//! `cargo xtask wheel`: the Python wheel for glibc 2.28 and later, and its tests.

use crate::shell::{self, root, target_dir, tools_dir};
use crate::{gpu, missing, platforms};
use anyhow::{Context, Result, bail};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, process};

pub const USAGE: &str = "usage: cargo xtask wheel [--test]
It needs what `.ci/run python` installs. `pip install .` builds for this machine alone, without that.";

pub fn run(args: &[String]) -> Result<()> {
    match args {
        [] => build().map(|wheel| println!("{}", wheel.display())),
        [flag] if flag == "--test" => {
            let folder = env::temp_dir().join(format!("mrcache-wheel-{}", process::id()));
            test(&build()?, &folder)?;
            Ok(fs::remove_dir_all(folder)?)
        }
        _ => bail!("{USAGE}"),
    }
}

/// Builds the wheel as `pip install` of the checkout does, but with a compiler for the old glibc.
pub fn build() -> Result<PathBuf> {
    let folder = target_dir().join("wheel");
    let (compiler, out) = (folder.join("cc"), folder.join("dist"));
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let flags = platforms::glibc_flags("2.28")?.join("' '");
    // The launcher links the unwinder in, and the system's needs the system's glibc.
    let unwinder = tools_dir().join("libgcc-static/lib/gcc/x86_64-conda-linux-gnu/13.4.0");
    let unwinder = missing::file(unwinder, "python")?;
    let script = format!("#!/bin/sh\nexec cc '{flags}' '-L{}' \"$@\"\n", unwinder.display());
    fs::write(&compiler, script)?;
    fs::set_permissions(&compiler, PermissionsExt::from_mode(0o755))?;

    let mut pip = Command::new(tool("python")?);
    pip.args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]).arg(&out).arg(root());
    pip.env("MATURIN_PEP517_ARGS", "--locked --compatibility manylinux_2_28 --auditwheel check");
    pip.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", &compiler).env("CC", &compiler);
    shell::run(pip.env("CARGO_TARGET_DIR", &folder))?;
    Ok(fs::read_dir(out)?.next().context("pip has made no wheel")??.path())
}

/// The interpreter of one of the environments that CI sets up.
fn tool(environment: &str) -> Result<PathBuf> {
    missing::file(tools_dir().join(environment).join("bin/python"), "python")
}

/// Makes a new environment in `folder` that sees the packages of `base`, installs the wheel there
/// with no compiler in reach, and returns its interpreter.
pub fn install(wheel: &Path, base: &str, folder: &Path) -> Result<PathBuf> {
    let venv = ["-m", "venv", "--clear", "--without-pip", "--system-site-packages"];
    shell::run(Command::new(tool(base)?).args(venv).arg(folder))?;
    let python = folder.join("bin/python");
    let mut pip = Command::new(&python);
    pip.args(["-m", "pip", "install", "--quiet", "--no-index"]).arg(wheel);
    shell::run(pip.env("PATH", folder.join("bin")))?;
    Ok(python)
}

fn test(wheel: &Path, folder: &Path) -> Result<()> {
    let (tests, standin) = (root().join("mrcache-python/tests"), gpu::cuda_standin()?);
    let oldest = install(wheel, "python", &folder.join("oldest"))?;
    let with_torch = install(wheel, "pytorch", &folder.join("with torch"))?;
    let in_folder = |python: &Path| {
        let mut command = Command::new(python);
        command.current_dir(folder).env("TESTKIT_CUDA_STANDIN", &standin);
        command
    };
    for (python, left_out) in [(&oldest, "test_torch.py"), (&with_torch, "test_nixl.py")] {
        let mut pytest = in_folder(python);
        pytest.args(["-m", "pytest", "--quiet", "--ignore"]).arg(tests.join(left_out)).arg(&tests);
        shell::run(&mut pytest)?;
    }
    // Python 3.11 shows no `__buffer__`.
    shell::run(in_folder(&with_torch).args(["-m", "mypy.stubtest", "mrcache"]))
}
