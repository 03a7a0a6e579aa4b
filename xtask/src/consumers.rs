//! `cargo xtask consumers [--debug] [NAME...]`: programs that use the project from outside.
//!
//! Each is built in a temporary folder, and moves data through cached io_uring pins from buffers
//! that it frees and reuses.

mod native;
mod rust;

use crate::install::Install;
use crate::shell::{self, root, target_dir};
use anyhow::{Context, Result, ensure};
use std::cell::OnceCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

type Consumer = (&'static str, fn(&Site) -> Result<()>);

const CONSUMERS: &[Consumer] = &[
    ("c-shared", native::shared),
    ("c-static", native::r#static),
    ("cmake", native::cmake),
    ("python", native::python),
    ("asan", native::address_sanitizer),
    ("valgrind", native::valgrind),
    ("rust-git", rust::from_git),
    ("rust-packaged", rust::from_packages),
];

pub const USAGE: &str = "usage: cargo xtask consumers [--debug] [NAME...]";

pub fn run(args: &[String]) -> Result<()> {
    let (debug, wanted): (Vec<_>, Vec<_>) = args.iter().partition(|arg| *arg == "--debug");
    let names: Vec<_> = CONSUMERS.iter().map(|(name, _)| *name).collect();
    for name in &wanted {
        ensure!(names.contains(&name.as_str()), "`{name}` is none of {}", names.join(", "));
    }
    let folder =
        shell::read(Command::new("mktemp").args(["-d", "-t", "mrcache-consumers.XXXXXX"]))?;
    let site =
        Site { folder: folder.trim().into(), debug: !debug.is_empty(), prefix: OnceCell::new() };
    shell::run(site.command("cp").arg("-r").args(["c", "cpp", "python"].map(example)).arg("."))?;

    let mut failed = Vec::new();
    for (name, consumer) in CONSUMERS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!("--- {name}");
            if let Err(error) = consumer(&site) {
                eprintln!("error: {error:#}");
                failed.push(*name);
            }
        }
    }
    ensure!(failed.is_empty(), "{} failed; see {}", failed.join(", "), site.folder.display());
    Ok(fs::remove_dir_all(&site.folder)?)
}

fn example(folder: &str) -> PathBuf {
    root().join("examples").join(folder)
}

/// The temporary folder, with copies of the examples.
struct Site {
    folder: PathBuf,
    debug: bool,
    prefix: OnceCell<PathBuf>,
}

impl Site {
    /// The C library, installed as a package would be: staged under `DESTDIR`, and then moved.
    fn prefix(&self) -> Result<&Path> {
        if let Some(prefix) = self.prefix.get() {
            return Ok(prefix);
        }
        let prefix = self.folder.join("prefix");
        let destdir = Some(self.folder.join("staged"));
        let install =
            Install { prefix: prefix.clone(), destdir, debug: self.debug, ..Install::default() };
        fs::rename(install.run()?, &prefix)?;
        shell::read(Command::new(prefix.join("bin/mrcache-info")).arg("--help"))?;
        Ok(self.prefix.get_or_init(|| prefix))
    }

    /// A command that runs here, and finds only the library that is installed here.
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_remove("LD_LIBRARY_PATH");
        command.env("PKG_CONFIG_LIBDIR", self.folder.join("prefix/lib/pkgconfig"));
        command.env("CARGO_TARGET_DIR", target_dir().join("consumers"));
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("MRCACHE_") {
                command.env_remove(name);
            }
        }
        command
    }

    /// A program under a watchdog.
    fn program(&self, path: impl AsRef<OsStr>) -> Command {
        let mut command = self.command("timeout");
        command.args(["--kill-after=5", "180"]).arg(path);
        command
    }
}

/// Runs a consumer, whose bytes must all arrive. Returns its hits, out of 200 requests.
fn hits(program: &mut Command) -> Result<u32> {
    let output = shell::read(program)?;
    print!("{output}");
    let counters = output.strip_prefix("every byte arrived: ").context("it did not finish")?;
    let hits = counters.split_whitespace().find_map(|word| word.strip_prefix("hits="));
    Ok(hits.context("it did not count its hits")?.parse()?)
}

/// The consumer must be fresh and mostly hit, and must notice when its cache is made stale.
fn judge(mut program: Command) -> Result<()> {
    ensure!(hits(&mut program)? >= 150, "too few requests were served from the cache");
    let blind = program.arg("monitors=manual").stderr(Stdio::piped()).output()?;
    ensure!(
        String::from_utf8_lossy(&blind.stderr).contains("wrong bytes arrived"),
        "with nothing to report its frees, it should have met stale pins: {blind:?}"
    );
    Ok(())
}
