//! Building the stand-in drivers against the vendors' headers.

use crate::shell::{self, root, target_dir, tools_dir};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// HIP's headers must be told the platform.
pub const ON_AMD: &str = "-D__HIP_PLATFORM_AMD__";
/// Keeps the heaps of two stand-ins apart in one process.
const OWN_SYMBOLS: &str = "-Wl,--default-symver";

/// The folders that hold each stand-in.
pub struct StandIns {
    pub cuda: PathBuf,
    pub hip5: PathBuf,
    pub hip6: PathBuf,
}

/// Where the GPU task keeps what it builds.
pub fn out_dir(name: &str) -> Result<PathBuf> {
    let dir = target_dir().join("gpu").join(name);
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

/// A file that `.ci/setup/60-gpu.sh` installs.
pub fn installed(path: impl AsRef<Path>) -> Result<PathBuf> {
    crate::missing::file(tools_dir().join(path), "gpu")
}

pub fn cc() -> Command {
    let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    command.args(["-Wall", "-Wextra", "-Werror", "-O1", "-g", "-pthread"]);
    command
}

pub fn cuda_headers() -> Result<PathBuf> {
    installed("cuda/targets/x86_64-linux/include")
}

/// Builds the stand-in for CUDA, and returns its folder.
pub fn cuda() -> Result<PathBuf> {
    let cuda = out_dir("cuda")?;
    let mut command = library(&cuda, "libcuda.so", 1, &["cuda.c", "heap.c"])?;
    shell::run(command.arg(OWN_SYMBOLS).arg("-isystem").arg(cuda_headers()?))?;
    Ok(cuda)
}

pub fn build() -> Result<StandIns> {
    installed("/usr/include/hip/hip_runtime_api.h")?;
    let hip5 = hip(5, &[Path::new("/usr/include")], &[])?;
    let headers = [installed("hip6-headers")?, installed("hip6/include")?];
    let hip6 = hip(6, &[&headers[0], &headers[1]], &["-DHAS_DMA_BUF"])?;
    Ok(StandIns { cuda: cuda()?, hip5, hip6 })
}

fn hip(version: u32, headers: &[&Path], flags: &[&str]) -> Result<PathBuf> {
    let dir = out_dir(&format!("hip{version}"))?;
    let mut hsa = library(&dir, "libhsa-runtime64.so", 1, &["hsa.c", "heap.c"])?;
    hsa.arg(OWN_SYMBOLS);
    let mut hip = library(&dir, "libamdhip64.so", version, &["hip.c"])?;
    hip.arg(dir.join("libhsa-runtime64.so.1"));
    for mut command in [hsa, hip] {
        for folder in headers {
            command.arg("-isystem").arg(folder);
        }
        command.args(flags).arg(ON_AMD);
        shell::run(command.arg(format!("-DEXPECTED_MAJOR={version}")))?;
    }
    Ok(dir)
}

/// The command that builds `dir/name.version`. The plain name links to it.
fn library(dir: &Path, name: &str, version: u32, sources: &[&str]) -> Result<Command> {
    let soname = format!("{name}.{version}");
    link(Path::new(&soname), &dir.join(name))?;
    let mut command = cc();
    command.current_dir(root().join("testing/mrcache-gpu-check/standins")).args(sources);
    command
        .args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), "-o"])
        .arg(dir.join(soname));
    Ok(command)
}

/// Makes or replaces a symbolic link.
pub fn link(target: &Path, path: &Path) -> Result<()> {
    if path.is_symlink() {
        fs::remove_file(path)?;
    }
    Ok(std::os::unix::fs::symlink(target, path)?)
}
