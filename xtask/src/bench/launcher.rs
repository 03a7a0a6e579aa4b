//! The rows that run a program with `mrcache-run` and without.

use super::job::{Job, Who};
use super::section::{Column, Section, row};
use crate::install::Install;
use crate::shell::{self, root};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The workload is a file of `testing/mrcache-bench/launched`, and the size a number of buffers.
pub const LAUNCHER: Section = Section {
    title: "An unmodified program, in nanoseconds",
    columns: &[Column("stock", Who::Stock, "", 1), Column("mrcache-run", Who::Launched, "", 1)],
    ratios: &[("stock / mrcache-run", 0, 1)],
    rows: &[
        row("launcher: a hit in Open MPI's cache, 1,000 entries", "grdma", 1000),
        row("launcher: the same on two threads", "grdma", 1000).figure(1),
        row("launcher: a hit in Open MPI's cache, 1 entry", "grdma", 1),
        row("launcher: map, touch, unmap beside an idle libfabric", "unmap", 0),
        row("launcher: the same while it keeps 1,000 other buffers", "unmap", 1000),
    ],
};

/// The folder with the launcher and the programs.
pub struct Programs(PathBuf);

impl Programs {
    pub fn build(dir: &Path) -> Result<Self> {
        let flags = |package| {
            let flags =
                shell::read(Command::new("pkg-config").args(["--cflags", "--libs", package]));
            flags.context("the launcher's rows need the headers of Open MPI 4.1 and libfabric")
        };
        let (open_mpi, fabric) = (flags("ompi-c")?.replace("-I", "-isystem"), flags("libfabric")?);
        let prefix = dir.join("launcher");
        let dir = Install { prefix, commands_only: true, ..Install::default() }.run()?;
        let compile = |source: &str, output: &str, flags: &str, object: Option<PathBuf>| {
            let mut cc = Command::new("cc");
            cc.args(["-Wall", "-Wextra", "-Werror", "-O2", "-pthread", "-o"]).arg(dir.join(output));
            cc.arg(root().join("testing/mrcache-bench/launched").join(source)).args(object);
            shell::run(cc.args(flags.split_whitespace()))
        };
        compile("grdma.c", "grdma", &format!("{open_mpi} -lopen-pal"), None)?;
        compile("unmap.c", "provider.so", &format!("-shared -fPIC -DPROVIDER {fabric}"), None)?;
        compile("unmap.c", "unmap", &fabric, Some(dir.join("provider.so")))?;
        Ok(Self(dir))
    }

    pub fn command(&self, job: &Job) -> Command {
        let mut command = Command::new("env");
        if job.who == Who::Launched {
            command.arg("IS_LAUNCHED=1").arg(self.0.join("bin/mrcache-run"));
        }
        command.arg(self.0.join(job.workload)).arg(job.size.to_string()).env("FI_PROVIDER", "tcp");
        for (name, value) in [("ess_singleton_isolated", "1"), ("pml", "ob1"), ("btl", "self")] {
            command.env(format!("OMPI_MCA_{name}"), value);
        }
        command
    }
}
