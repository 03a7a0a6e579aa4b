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
        cargo.args(["xtask", "install", "--debug", "--commands-only", "--prefix"]).arg(&prefix);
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

/// A file in the folder where `.ci/setup` puts conda-forge's packages.
pub fn tool(file: &str) -> PathBuf {
    let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("mrcache").join(file)
}

/// conda-forge's Open MPI 5.0, with the UCX and libfabric that it brings.
pub fn conda(file: &str) -> PathBuf {
    tool("openmpi5").join(file)
}

/// The variables for a job of Open MPI's that has one rank and no `mpirun`.
pub const SINGLETON: [(&str, &str); 3] =
    [("OMPI_MCA_ess_singleton_isolated", "1"), ("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self")];

/// The name under which the installed `mrcache-check.c` is compiled.
pub const CHECK: &str = "mrcache-check";

pub fn ucx_user(flags: &[&str]) -> PathBuf {
    compiled("ucx_user", &[flags, &["-lucs", "-lucm"]].concat())
}

/// Compiles a file of `c/`. The guest, where that is slow, finds what was compiled outside it.
pub fn compiled(name: &str, flags: &[&str]) -> PathBuf {
    static COMPILING: Mutex<()> = Mutex::new(());
    let own =
        |name| Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/launcher/c/{name}.c"));
    let source =
        if name == CHECK { prefix().join("share/mrcache/mrcache-check.c") } else { own(name) };
    let texts = [&source, &own("ucx_cache")].map(|file| fs::read(file).unwrap());
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((texts, flags));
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
    /// conda-forge's, which has both UCX and libfabric.
    Mpich43,
    /// Its providers of libfabric are all plug-ins.
    Intel,
}

impl Mpi {
    fn mpirun(self) -> PathBuf {
        match self {
            Self::Open41 => "/usr/bin/mpirun.openmpi".into(),
            Self::Open50 => conda("bin/mpirun"),
            Self::Mpich => "/usr/bin/mpirun.mpich".into(),
            Self::Mpich43 => tool("mpich/bin/mpiexec"),
            Self::Intel => tool("intel-mpi/bin/mpiexec"),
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
        let in_prefix = |prefix: PathBuf| {
            format!("-I{0}include -L{0}lib -Wl,-rpath,{0}lib -lmpi", prefix.display())
        };
        let flags = match self {
            Self::Open41 => of_package("ompi-c").replace("-I", "-isystem"),
            Self::Mpich => of_package("mpich").replace("-I", "-isystem"),
            Self::Open50 => in_prefix(conda("")),
            // Intel MPI runs MPICH's programs.
            Self::Mpich43 | Self::Intel => in_prefix(tool("mpich/")),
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
            Self::Mpich | Self::Mpich43 => "-iface lo".into(),
            Self::Intel => "-hosts 127.0.0.1 -iface lo".into(),
        };
        if self == Self::Intel {
            let path = format!("{}:/usr/bin:/bin", tool("intel-mpi/bin").display());
            command.env("I_MPI_ROOT", tool("intel-mpi")).env("PATH", path);
            command.env("LD_LIBRARY_PATH", tool("intel-mpi/lib"));
            command.env("FI_PROVIDER_PATH", tool("intel-mpi/lib/libfabric"));
            command.envs([("I_MPI_PIN", "0"), ("I_MPI_WAIT_MODE", "1"), ("I_MPI_FABRICS", "ofi")]);
        }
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

    /// The administrator's check, with the arguments that make it try every way.
    pub fn check(self) -> [PathBuf; 3] {
        let library = compiled(CHECK, &["-shared", "-fPIC", "-DLIBRARY"]);
        [self.compiled(CHECK, &[]), "--library".into(), library]
    }
}

#[track_caller]
pub fn assert_every_way_is_right(printed: &str) {
    assert_eq!(printed.matches(" right\n").count(), 16, "{printed}");
    assert_has(printed, "wrong bytes after: none.");
}

/// Open MPI's jobs race to make and remove a common folder, and two ranks fill a small machine.
pub fn run_job(command: &mut Command) -> String {
    static RUNNING: Mutex<()> = Mutex::new(());
    let _alone = RUNNING.lock();
    testkit::run(command)
}
