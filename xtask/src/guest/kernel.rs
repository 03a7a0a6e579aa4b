//! The kernels that the guest can boot, from Debian's packages.

use super::packages::{Apt, find, unpacked_once};
use crate::shell;
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// In the order of loading. Each kernel has some of them built in, or lacks them and does not need
/// them. rdma_rxe needs crc32_generic, and does not declare it.
const MODULES: &str = "virtio_ring virtio_pci_modern_dev virtio_pci_legacy_dev virtio virtio_pci \
    netfs fscache 9pnet 9pnet_virtio 9p overlay dummy crc32_generic ib_core ib_uverbs udp_tunnel \
    ip6_udp_tunnel rdma_rxe configfs iw_cm ib_cm rdma_cm rdma_ucm";

#[derive(Clone, Copy)]
pub struct Kernel {
    version: &'static str,
    /// The package that depends on the latest build.
    package: &'static str,
    /// The release of Debian that has it, unless that is this machine's own.
    suite: Option<&'static str>,
}

impl Kernel {
    pub const DEFAULT: Self = Self { version: "6.1", package: "linux-image-amd64", suite: None };
    const ALL: [Self; 3] = [
        Self { version: "5.10", package: "linux-image-amd64", suite: Some("bullseye") },
        Self::DEFAULT,
        Self { version: "6.12", package: "linux-image-6.12-amd64", suite: None },
    ];

    pub fn named(version: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|kernel| kernel.version == version).with_context(|| {
            let known = Self::ALL.map(|kernel| kernel.version).join(", ");
            format!("--kernel `{version}` is not one of {known}")
        })
    }

    /// Returns a folder with `vmlinux`, and with `initramfs/modules`. The caller holds the guest's lock.
    pub fn unpacked(self) -> Result<PathBuf> {
        let contents = format!("{}\n{MODULES}\n", self.package);
        unpacked_once(&format!("linux-{}", self.version), &contents, |dir| self.unpack(dir))
    }

    fn unpack(self, dir: &Path) -> Result<()> {
        let (work, modules) = (dir.join("work"), dir.join("initramfs/modules"));
        let apt = self.suite.map_or(Ok(Apt::default()), |suite| Apt::of_suite(suite, &work))?;
        let root = apt.unpack(apt.dependencies(self.package)?, &work)?;
        fs::create_dir_all(&modules)?;
        for (index, module) in MODULES.split_whitespace().enumerate() {
            let copy = modules.join(format!("{index:02}-{module}.ko"));
            match find(&root, &format!("{module}.ko*"))? {
                Some(file) if file.extension().is_some_and(|it| it == "xz") => {
                    decompress(&file, &copy)?
                }
                Some(file) => _ = fs::copy(file, copy)?,
                None => {}
            }
        }
        // An emulated processor takes as long to decompress the kernel as to boot it.
        let image = find(&root, "vmlinuz-*")?.context("the package has no kernel")?;
        let payload = work.join("payload");
        fs::write(&payload, payload_of(&fs::read(image)?).context("the kernel is no bzImage")?)?;
        decompress(&payload, &dir.join("vmlinux"))?;
        Ok(fs::remove_dir_all(work)?)
    }
}

/// The compressed kernel in a bzImage, where the header of x86's boot protocol says that it is.
fn payload_of(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
    // Its last four bytes are the plain size.
    image.get(start..start + field(0x24c)?.checked_sub(4)?)
}

/// Debian has compressed its kernels with xz, and the later ones with zstd, whose tool reads both.
fn decompress(file: &Path, plain: &Path) -> Result<()> {
    let (from, to) = (File::open(file)?, File::create(plain)?);
    shell::run(Command::new("zstd").arg("--decompress").stdin(from).stdout(to))
}
