//! Making a static library that defines nothing but the interface.
//!
//! The one from rustc exports all of Rust's runtime, and so clashes with any other Rust library
//! in the program. Linked into one object, everything else can be made local.

use crate::shell::{self, read};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn tool(variable: &str, default: &str, folder: &Path) -> Command {
    let mut command = Command::new(env::var_os(variable).unwrap_or(default.into()));
    command.current_dir(folder);
    command
}

/// Makes the library from the one that cargo left in `built`, unless that has been done.
pub fn seal(built: &Path) -> Result<PathBuf> {
    let folder = built.join("sealed");
    let (raw, sealed) = (built.join("libmrcache_c.a"), folder.join("libmrcache.a"));
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&sealed) > modified(&raw).max(modified(&env::current_exe()?)) {
        return Ok(sealed);
    }
    fs::create_dir_all(&folder)?;

    let exports =
        read(tool("NM", "nm", built).args(["--dynamic", "--defined-only", "libmrcache_c.so"]))?;
    let exports = exports.split_whitespace().filter(|word| word.starts_with("mrcache_"));
    let mut link = tool("LD", "ld", &folder);
    // A section group would be dropped in favour of another library's, with its local symbols.
    link.args(["-r", "--gc-sections", "--force-group-allocation", "-o", "mrcache.o"]);
    link.args(exports.map(|symbol| format!("--undefined={symbol}")));
    // No symbol leads to a constructor.
    shell::run(link.arg("--whole-archive").arg(&raw))?;
    shell::run(tool("OBJCOPY", "objcopy", &folder).args([
        "--wildcard",
        "--keep-global-symbol=mrcache_*",
        "--remove-section=.llvmbc",
        "--remove-section=.llvmcmd",
        "mrcache.o",
    ]))?;
    shell::run(tool("AR", "ar", &folder).args(["rcsD", "fresh.a", "mrcache.o"]))?;
    fs::rename(folder.join("fresh.a"), &sealed)?;
    Ok(sealed)
}
