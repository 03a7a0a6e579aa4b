//! QEMU, a kernel and BusyBox, from Debian's packages.
//!
//! They are unpacked, not installed: that needs no privilege and changes nothing on this machine.

use crate::missing::Missing;
use crate::shell::{self, tools_dir};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;

const PACKAGES: &str =
    "busybox-static qemu-system-common qemu-system-data qemu-system-x86 seabios linux-image-amd64";

/// In the order of loading. rdma_rxe needs crc32_generic, and does not declare it.
const MODULES: &str = "virtio_ring virtio_pci_modern_dev virtio_pci_legacy_dev virtio virtio_pci \
    9pnet 9pnet_virtio netfs fscache 9p overlay dummy crc32_generic ib_core ib_uverbs udp_tunnel \
    ip6_udp_tunnel rdma_rxe configfs iw_cm ib_cm rdma_cm rdma_ucm";

/// Returns a folder with `vmlinux`, `initramfs/` and the unpacked packages under `root/`.
/// The caller holds the guest's lock.
pub fn unpacked() -> Result<PathBuf> {
    let dir = tools_dir().join("guest");
    let contents = format!("{PACKAGES}\n{MODULES}\n");
    if fs::read_to_string(dir.join("contents")).ok().as_ref() != Some(&contents) {
        eprintln!("guest: unpacking Debian's packages in {}", dir.display());
        let needs = "the guest needs Debian 12 on x86-64, after `apt-get update`";
        unpack(&dir).context(Missing(needs.into()))?;
        fs::write(dir.join("contents"), contents)?;
    }
    Ok(dir)
}

fn unpack(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    let (debs, root, modules) = (dir.join("debs"), dir.join("root"), dir.join("initramfs/modules"));
    fs::create_dir_all(&debs)?;
    fs::create_dir_all(&modules)?;
    let download = ["-qq", "-o", "APT::Sandbox::User=root", "download"];
    shell::run(Command::new("apt-get").args(download).args(names()?).current_dir(&debs))?;
    for deb in fs::read_dir(&debs)? {
        shell::run(Command::new("dpkg-deb").arg("-x").arg(deb?.path()).arg(&root))?;
    }

    fs::copy(root.join("bin/busybox"), dir.join("initramfs/busybox"))?;
    for (index, module) in MODULES.split_whitespace().enumerate() {
        let file = find(&root.join("lib/modules"), &format!("{module}.ko"))?;
        fs::copy(file, modules.join(format!("{index:02}-{module}.ko")))?;
    }
    decompress(&find(&root.join("boot"), "vmlinuz-*")?, &dir.join("vmlinux"))?;
    for spent in [debs, root.join("boot"), root.join("lib/modules")] {
        fs::remove_dir_all(spent)?;
    }
    Ok(())
}

/// [`PACKAGES`], the kernel behind the last of them, and the libraries that QEMU lacks here.
fn names() -> Result<BTreeSet<String>> {
    let words_after = |marker: &str, program: &str, args: &[&str]| -> Result<Vec<String>> {
        let output = shell::read(Command::new(program).args(args).env("LC_ALL", "C"))?;
        let rests = output.lines().filter_map(|line| line.trim_start().strip_prefix(marker));
        Ok(rests.filter_map(|rest| rest.split_whitespace().next().map(Into::into)).collect())
    };
    let install = ["--simulate", "--no-install-recommends", "install", "qemu-system-x86"];
    let mut names: BTreeSet<String> = PACKAGES.split_whitespace().map(Into::into).collect();
    names.extend(words_after("Inst ", "apt-get", &install)?);
    names.extend(words_after("Depends: ", "apt-cache", &["depends", "linux-image-amd64"])?);
    Ok(names)
}

fn find(dir: &Path, pattern: &str) -> Result<PathBuf> {
    let found = shell::read(Command::new("find").arg(dir).args(["-name", pattern]))?;
    Ok(found.lines().next().with_context(|| format!("no {pattern} in {}", dir.display()))?.into())
}

/// An emulated processor takes as long to decompress the kernel as to boot it.
fn decompress(image: &Path, elf: &Path) -> Result<()> {
    const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
    let start = fs::read(image)?.windows(XZ_MAGIC.len()).position(|bytes| bytes == XZ_MAGIC);
    let mut stream = File::open(image)?;
    stream.seek(SeekFrom::Start(start.context("the kernel is not compressed with xz")? as u64))?;
    let args = ["--decompress", "--single-stream"];
    shell::run(Command::new("xz").args(args).stdin(stream).stdout(File::create(elf)?))
}
