//! `cargo xtask install`: the C library, its header and package files, and the two commands.

mod archive;
mod launcher;

use crate::shell::{self, cargo, root, target_dir};
use anyhow::{Context, Result, bail};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io};

pub const USAGE: &str = "usage: [DESTDIR=DIR] cargo xtask install --prefix DIR [--debug] \
    [--libraries-only | --commands-only]";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// As in mrcache-c/build.rs.
const SONAME: &str = "libmrcache.so.0";

/// What to install, and where.
#[derive(Default)]
pub struct Install {
    /// Where the files will be used.
    pub prefix: PathBuf,
    /// A folder that stands for `/` while they are written.
    pub destdir: Option<PathBuf>,
    /// Build without optimisation.
    pub debug: bool,
    /// Leave out `mrcache-info`, and `mrcache-run` with its libraries.
    pub libraries_only: bool,
    /// Leave out the C library, as the Python wheel does.
    pub commands_only: bool,
}

pub fn run(args: &[String]) -> Result<()> {
    let destdir = env::var_os("DESTDIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let mut install = Install { destdir, ..Install::default() };
    let mut args = args.iter().map(String::as_str);
    while let Some(arg) = args.next() {
        match arg {
            "--prefix" => install.prefix = args.next().unwrap_or_default().into(),
            "--debug" => install.debug = true,
            "--libraries-only" => install.libraries_only = true,
            "--commands-only" => install.commands_only = true,
            _ => match arg.strip_prefix("--prefix=") {
                Some(prefix) => install.prefix = prefix.into(),
                None => bail!("unknown argument `{arg}`\n{USAGE}"),
            },
        }
    }
    if install.prefix.as_os_str().is_empty() {
        bail!("no prefix is given\n{USAGE}");
    }
    if install.libraries_only && install.commands_only {
        bail!("that leaves nothing to install\n{USAGE}");
    }
    println!("installed mrcache {VERSION} in {}", install.run()?.display());
    Ok(())
}

impl Install {
    /// Builds and installs. Returns the folder that has `include` and `lib`.
    pub fn run(&self) -> Result<PathBuf> {
        let prefix = path::absolute(&self.prefix)?;
        let to = match &self.destdir {
            Some(destdir) => destdir.join(prefix.strip_prefix("/")?),
            None => prefix.clone(),
        };
        let lib = to.join("lib");
        fs::create_dir_all(&lib).with_context(|| format!("cannot create {}", lib.display()))?;

        let built = target_dir().join(if self.debug { "debug" } else { "release" });
        fs::create_dir_all(&built)?;
        // Tests install at the same time, and cargo's lock ends with its build.
        let lock = File::create(built.join("install.lock"))?;
        lock.lock()?;
        let mut build = cargo();
        build.args(["build", "--target-dir"]).arg(target_dir());
        build.args((!self.commands_only).then_some("-pmrcache-c"));
        if !self.libraries_only {
            build.args(["-pmrcache-info", "-pmrcache-run", "-pmrcache-preload"]);
        }
        shell::run(build.args((!self.debug).then_some("--release")))?;

        if !self.libraries_only {
            for (file, path) in [
                (built.join("mrcache-info"), "bin/mrcache-info"),
                (launcher::build_shim(&built)?, "lib/mrcache/libmrcache-shim.so"),
                (built.join("libmrcache_preload.so"), "lib/mrcache/libmrcache-preload.so"),
                (built.join("mrcache-run"), "bin/mrcache-run"),
            ] {
                copy(&file, &to.join(path), 0o755)?;
            }
            for (package, folder, name) in [
                ("mrcache-info", "man/man1", "mrcache-info.1"),
                ("mrcache-run", "man/man1", "mrcache-run.1"),
                ("mrcache-run", "mrcache", "mrcache-check.c"),
            ] {
                let file = root().join(package).join("share").join(name);
                copy(&file, &to.join("share").join(folder).join(name), 0o644)?;
            }
        }
        if self.commands_only {
            return Ok(to);
        }

        let source = root().join("mrcache-c");
        let shared = format!("libmrcache.so.{VERSION}");
        copy(&built.join("libmrcache_c.so"), &lib.join(&shared), 0o755)?;
        replace(&lib.join(SONAME), |fresh| symlink(&shared, fresh))?;
        replace(&lib.join("libmrcache.so"), |fresh| symlink(SONAME, fresh))?;
        copy(&archive::seal(&built)?, &lib.join("libmrcache.a"), 0o644)?;
        for header in fs::read_dir(source.join("include"))? {
            let header = header?;
            copy(&header.path(), &to.join("include").join(header.file_name()), 0o644)?;
        }
        for (folder, name) in [
            ("pkgconfig", "mrcache.pc"),
            ("pkgconfig", "mrcache-static.pc"),
            ("cmake/mrcache", "mrcache-config.cmake"),
            ("cmake/mrcache", "mrcache-config-version.cmake"),
        ] {
            let text = fs::read_to_string(source.join(format!("package/{name}.in")))?
                .replace("@VERSION@", VERSION)
                .replace("@PREFIX@", &prefix.to_string_lossy().replace(' ', "\\ "));
            replace(&lib.join(folder).join(name), |fresh| {
                fs::write(fresh, text)?;
                fs::set_permissions(fresh, PermissionsExt::from_mode(0o644))
            })?;
        }
        Ok(to)
    }
}

fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    replace(to, |fresh| {
        fs::copy(from, fresh)?;
        fs::set_permissions(fresh, PermissionsExt::from_mode(mode))
    })
}

/// Makes a file beside `path` and renames it, so that a running program keeps the old one.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let mut fresh = OsString::from(path);
    fresh.push(format!(".{}", std::process::id()));
    let result = fs::create_dir_all(path.parent().context("the path has no folder")?)
        .and_then(|()| make(fresh.as_ref()))
        .and_then(|()| fs::rename(&fresh, path));
    if result.is_err() {
        let _ = fs::remove_file(&fresh);
    }
    result.with_context(|| format!("cannot write {}", path.display()))
}
