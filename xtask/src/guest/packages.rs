//! Debian's packages, of which the guest needs QEMU, BusyBox and a kernel.
//!
//! They are unpacked, not installed: that needs no privilege and changes nothing on this machine.

use crate::missing::Missing;
use crate::shell::{self, tools_dir};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const EMULATOR: &str = "busybox-static qemu-system-common qemu-system-data qemu-system-x86 seabios";

/// Returns a folder that has QEMU and BusyBox unpacked. The caller holds the guest's lock.
pub fn emulator() -> Result<PathBuf> {
    let dir = unpacked_once("emulator", EMULATOR, |dir| {
        let apt = Apt::default();
        let mut names: BTreeSet<String> = EMULATOR.split_whitespace().map(Into::into).collect();
        // These are the libraries that QEMU lacks here.
        let install = ["--simulate", "--no-install-recommends", "install", "qemu-system-x86"];
        names.extend(words_after("Inst ", apt.command("apt-get").args(install))?);
        apt.unpack(names, dir).map(drop)
    })?;
    Ok(dir.join("root"))
}

/// Returns the folder with this `name`. Unless it has these `contents` already, `unpack` fills it.
pub fn unpacked_once(
    name: &str,
    contents: &str,
    unpack: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = tools_dir().join(format!("guest-{name}"));
    if fs::read_to_string(dir.join("contents")).ok().as_deref() != Some(contents) {
        eprintln!("guest: unpacking Debian's packages in {}", dir.display());
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        let needs = "the guest needs Debian 12 on x86-64, after `apt-get update`";
        unpack(&dir).context(Missing(needs.into()))?;
        fs::write(dir.join("contents"), contents)?;
    }
    Ok(dir)
}

/// A source of packages. The default is this machine's own.
#[derive(Default)]
pub struct Apt {
    options: Vec<String>,
}

impl Apt {
    /// Another release of Debian, whose lists are kept in `dir`.
    pub fn of_suite(suite: &str, dir: &Path) -> Result<Self> {
        let keys = "/usr/share/keyrings/debian-archive-keyring.gpg";
        fs::create_dir_all(dir.join("lists/partial"))?;
        let source = format!("deb [signed-by={keys}] http://deb.debian.org/debian {suite} main\n");
        fs::write(dir.join("sources.list"), source)?;
        let dir = dir.display();
        let options = vec![
            format!("Dir::Etc::SourceList={dir}/sources.list"),
            format!("Dir::State::Lists={dir}/lists"),
            format!("Dir::Cache={dir}"),
            "Dir::Etc::SourceParts=-".into(),
            "Dir::State::Status=/dev/null".into(),
        ];
        let apt = Self { options };
        shell::run(apt.command("apt-get").args(["-qq", "update"]))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").args(["-o", "APT::Sandbox::User=root"]);
        command.args(self.options.iter().flat_map(|option| ["-o", option]));
        command
    }

    pub fn dependencies(&self, package: &str) -> Result<BTreeSet<String>> {
        words_after("Depends: ", self.command("apt-cache").args(["depends", package]))
    }

    /// Unpacks the packages in the folder `root` under `dir`, and returns that.
    pub fn unpack(&self, names: BTreeSet<String>, dir: &Path) -> Result<PathBuf> {
        let (debs, root) = (dir.join("debs"), dir.join("root"));
        fs::create_dir_all(&debs)?;
        shell::run(
            self.command("apt-get").args(["-qq", "download"]).args(names).current_dir(&debs),
        )?;
        for deb in fs::read_dir(&debs)? {
            shell::run(Command::new("dpkg-deb").arg("-x").arg(deb?.path()).arg(&root))?;
        }
        fs::remove_dir_all(debs)?;
        Ok(root)
    }
}

/// The first word after `marker`, from each line of the command's output that starts with it.
fn words_after(marker: &str, command: &mut Command) -> Result<BTreeSet<String>> {
    let output = shell::read(command)?;
    let rests = output.lines().filter_map(|line| line.trim_start().strip_prefix(marker));
    Ok(rests.filter_map(|rest| rest.split_whitespace().next().map(Into::into)).collect())
}

pub fn find(dir: &Path, pattern: &str) -> Result<Option<PathBuf>> {
    let found = shell::read(Command::new("find").arg(dir).args(["-name", pattern]))?;
    Ok(found.lines().next().map(Into::into))
}
