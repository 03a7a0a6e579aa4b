//! The part of the launcher that cargo cannot build: a library with versioned symbols that depends
//! on libc alone.

use crate::shell::{self, root};
use anyhow::Result;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Builds the shim in `built`, and returns its file.
pub fn build_shim(built: &Path) -> Result<PathBuf> {
    let shim = built.join("libmrcache-shim.so");
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args([
        "-shared",
        "-fPIC",
        "-O2",
        "-Wl,--version-script=symbols.map",
        "shim.c",
        "find.c",
        "deep.c",
        "-ldl",
        "-o",
    ]);
    shell::run(cc.arg(&shim).current_dir(root().join("mrcache-preload/shim")))?;
    Ok(shim)
}
