//! The installation, the peers and the programs that the tests share.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};
use std::{env, fs};
use testkit::{scratch_dir, workspace_root};

/// Where all is installed: `$TESTKIT_LAUNCHER_PREFIX`, or else a debug build made on first use.
pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    let install = || {
        let prefix = scratch_dir("launcher");
        // A cold build may take longer than the watchdog allows.
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["xtask", "install", "--debug", "--prefix"]).arg(&prefix);
        let output = cargo.current_dir(workspace_root()).env_remove("DESTDIR").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        prefix
    };
    PREFIX
        .get_or_init(|| env::var_os("TESTKIT_LAUNCHER_PREFIX").map_or_else(install, PathBuf::from))
}

pub fn launcher() -> PathBuf {
    prefix().join("bin/mrcache-run")
}

/// The launcher, asked for a report on standard error.
pub fn reporting() -> Command {
    let mut command = Command::new(launcher());
    command.env("MRCACHE_REPORT", "stderr");
    command
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}

/// Whether all these files are here. If not, the calling test is skipped.
#[track_caller]
pub fn has(files: &[impl AsRef<Path>]) -> bool {
    let missing = files.iter().map(AsRef::as_ref).find(|file| !file.exists());
    let why = |file: &Path| format!("there is no {}; see .ci/setup/75-launcher.sh", file.display());
    missing.inspect(|file| testkit::skip(&why(file))).is_none()
}

/// conda-forge's Open MPI 5.0, with the UCX and libfabric that it brings.
pub fn conda(file: &str) -> PathBuf {
    let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("mrcache/openmpi5")
        .join(file)
}

/// Compiles a file of `c/`. The guest, where that is slow, finds what was compiled outside it.
pub fn compiled(name: &str, flags: &[&str]) -> PathBuf {
    static COMPILING: Mutex<()> = Mutex::new(());
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/launcher/c/{name}.c"));
    let hash =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((fs::read(&source).unwrap(), flags));
    let output = scratch_dir("launcher-programs").join(format!("{name}-{hash:x}"));
    let _alone = COMPILING.lock();
    if !output.exists() {
        let fresh = output.with_extension(std::process::id().to_string());
        testkit::run(testkit::cc().arg(source).args(flags).arg("-o").arg(&fresh));
        fs::rename(fresh, &output).unwrap();
    }
    output
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mpi {
    /// Debian's, with UCX 1.13 and libfabric 1.17.
    Open41,
    Open50,
    /// Debian's, which runs on UCX.
    Mpich,
}

impl Mpi {
    fn mpirun(self) -> PathBuf {
        match self {
            Self::Open41 => "/usr/bin/mpirun.openmpi".into(),
            Self::Open50 => conda("bin/mpirun"),
            Self::Mpich => "/usr/bin/mpirun.mpich".into(),
        }
    }

    #[track_caller]
    pub fn is_here(self) -> bool {
        has(&[self.mpirun()])
    }

    /// Compiles a file of `c/` for this MPI.
    pub fn compiled(self, name: &str, more: &[&str]) -> PathBuf {
        let of_package = |package| {
            testkit::run(Command::new("pkg-config").args(["--cflags", "--libs", package]))
        };
        let flags = match self {
            Self::Open41 => of_package("ompi-c").replace("-I", "-isystem"),
            Self::Mpich => of_package("mpich").replace("-I", "-isystem"),
            Self::Open50 => {
                format!("-I{0}include -L{0}lib -Wl,-rpath,{0}lib -lmpi", conda("").display())
            }
        };
        compiled(name, &[&flags.split_whitespace().collect::<Vec<_>>(), more].concat())
    }

    /// `mpirun` for two ranks on this machine, with `flags`, ready for a program and its arguments.
    pub fn job(self, flags: &str, is_launched: bool) -> Command {
        let mut command = Command::new(self.mpirun());
        let common = "--allow-run-as-root --oversubscribe --bind-to none --host localhost:2 \
                      --mca mpi_yield_when_idle 1 --mca btl_tcp_if_include lo";
        let own = match self {
            Self::Open41 => format!("{common} --mca plm isolated --mca oob_tcp_if_include lo"),
            Self::Open50 => common.into(),
            Self::Mpich => String::new(),
        };
        command.args(["-np", "2"]).args(own.split_whitespace()).args(flags.split_whitespace());
        command.args(is_launched.then(launcher)).env("MRCACHE_REPORT", "stderr");
        command
            .env("UCX_TLS", "self,posix")
            .env("FI_PROVIDER", "tcp")
            .env("FI_TCP_IFACE", "lo")
            .env("FI_UDP_IFACE", "lo");
        command.env("BUFFER_LIBRARY", compiled("buffer", &["-shared", "-fPIC"]));
        command
    }
}

/// Open MPI's jobs race to make and remove a common folder, and two ranks fill a small machine.
pub fn run_job(command: &mut Command) -> String {
    static RUNNING: Mutex<()> = Mutex::new(());
    let _alone = RUNNING.lock();
    testkit::run(command)
}
