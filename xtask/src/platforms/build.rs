//! Building the tests for another processor or C library.

use crate::{missing, shell};
use anyhow::Result;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// Linked against glibc 2.17. It runs with the loader and libc in its working directory.
    OldestGlibc,
    StaticGlibc,
    Musl,
    Aarch64,
    Ppc64le,
}

/// The folder with the loader and libc. The newest is Debian's, and the others conda-forge's.
pub fn glibc_libraries(version: &str) -> Result<PathBuf> {
    match version {
        "2.41" => tool("glibc-2.41"),
        _ => Ok(glibc_sysroot(version)?.join("lib64")),
    }
}

/// The flags with which `cc` compiles and links for an older glibc.
pub fn glibc_flags(version: &str) -> Result<[String; 4]> {
    let (sysroot, libgcc) = (glibc_sysroot(version)?, tool("libgcc/lib")?);
    let (sysroot, libgcc) = (sysroot.display(), libgcc.display());
    Ok([
        format!("--sysroot={sysroot}"),
        format!("-B{sysroot}/usr/lib64"),
        format!("-L{sysroot}/usr/lib64"),
        format!("-L{libgcc}"),
    ])
}

fn glibc_sysroot(version: &str) -> Result<PathBuf> {
    tool(&format!("glibc-{version}/x86_64-conda-linux-gnu/sysroot"))
}

fn tool(name: &str) -> Result<PathBuf> {
    missing::file(shell::tools_dir().join(name), "platforms")
}

impl Build {
    /// What Debian's cross tools and libraries are named after.
    pub fn cross_prefix(self) -> Option<&'static str> {
        match self {
            Self::Aarch64 => Some("aarch64-linux-gnu"),
            Self::Ppc64le => Some("powerpc64le-linux-gnu"),
            _ => None,
        }
    }

    fn target(self) -> &'static str {
        match self {
            Self::OldestGlibc | Self::StaticGlibc => "x86_64-unknown-linux-gnu",
            Self::Musl => "x86_64-unknown-linux-musl",
            Self::Aarch64 => "aarch64-unknown-linux-gnu",
            Self::Ppc64le => "powerpc64le-unknown-linux-gnu",
        }
    }

    /// Builds the test programs, unless they are up to date, and returns their paths.
    pub fn test_programs(self) -> Result<Vec<PathBuf>> {
        let libraries = shell::read(Command::new("rustc").args([
            "--print=target-libdir",
            "--target",
            self.target(),
        ]))?;
        missing::file(libraries.trim().into(), "platforms")?;
        if let Some(prefix) = self.cross_prefix() {
            missing::program(&format!("{prefix}-gcc"), "platforms")?;
        }

        // Builds for one target differ in their flags, so each has a folder of its own.
        let dir = shell::target_dir().join("platforms").join(format!("{self:?}").to_lowercase());
        let mut flags = self.flags()?;
        flags.extend(["-Dwarnings".into(), "-Cdebuginfo=0".into()]);
        let mut cargo = shell::cargo();
        cargo.args(["build", "--quiet", "--package=monitor-memhooks", "--tests"]);
        if !matches!(self, Self::StaticGlibc | Self::Musl) {
            cargo.arg("--examples");
        }
        cargo.args(["--message-format=json-render-diagnostics", "--target", self.target()]);
        cargo.arg("--target-dir").arg(dir);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).env("CARGO_INCREMENTAL", "0");
        let messages = shell::read(&mut cargo)?;
        let program =
            |line: &str| Some(line.split_once(r#""executable":""#)?.1.split_once('"')?.0.into());
        Ok(messages.lines().filter_map(program).collect())
    }

    fn flags(self) -> Result<Vec<String>> {
        Ok(match self {
            Self::OldestGlibc => {
                let link = [
                    format!("-Wl,--disable-new-dtags,-rpath,.:{}", tool("libgcc/lib")?.display()),
                    "-Wl,--dynamic-linker=./ld-linux-x86-64.so.2".into(),
                ];
                let link = glibc_flags("2.17")?.into_iter().chain(link);
                link.map(|arg| format!("-Clink-arg={arg}")).collect()
            }
            Self::StaticGlibc => vec!["-Ctarget-feature=+crt-static".into()],
            Self::Musl => Vec::new(),
            Self::Aarch64 => self.cross_flags("ld-linux-aarch64.so.1"),
            Self::Ppc64le => self.cross_flags("ld64.so.2"),
        })
    }

    /// The programs name their loader and libraries in full. qemu could redirect their paths, but it
    /// takes a lock for that, and a forked child may inherit the lock held.
    fn cross_flags(self, loader: &str) -> Vec<String> {
        let prefix = self.cross_prefix().unwrap_or_default();
        vec![
            format!("-Clinker={prefix}-gcc"),
            format!("-Clink-arg=-Wl,--dynamic-linker=/usr/{prefix}/lib/{loader}"),
            format!("-Clink-arg=-Wl,--disable-new-dtags,-rpath,/usr/{prefix}/lib"),
        ]
    }
}
