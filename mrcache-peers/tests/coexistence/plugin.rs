//! The peers: finding their packages, building their plug-ins, and starting a process for them.

use crate::caches::{Theirs, try_pins};
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use testkit::{cc, run, scratch_dir, skip, workspace_root};

/// What a child process is to do.
const PART: &str = "COEXISTENCE_PART";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    OldUcx,
    NewUcx,
    OpenMpi,
    Libfabric,
    Mrcache,
}

impl Peer {
    /// Its name in the docs.
    pub fn name(self) -> &'static str {
        match self {
            Self::OldUcx => "UCX 1.13",
            Self::NewUcx => "UCX 1.22",
            Self::OpenMpi => "Open MPI 4.1",
            Self::Libfabric => "libfabric 1.17",
            Self::Mrcache => "libmrcache",
        }
    }

    pub fn path(self) -> PathBuf {
        output(&format!("{self:?}"))
    }

    pub fn open(self) -> Theirs {
        Theirs::open(&self.path())
    }

    /// Where its libraries are, if not on the search path.
    pub fn library_dir(self) -> Option<PathBuf> {
        let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
        let tools = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
        (self == Self::NewUcx).then(|| tools.join("mrcache/ucx/lib"))
    }

    /// Builds the plug-in. `Err` says what this machine lacks.
    pub fn build(self) -> Result<(), String> {
        let (source, package, version) = match self {
            Self::OldUcx => ("ucx", "ucx-ucs", "1.13."),
            Self::NewUcx => ("ucx", "ucx-ucs", "1.22."),
            Self::OpenMpi => ("openmpi", "ompi-c", "4.1."),
            Self::Libfabric => ("libfabric", "libfabric", "1.17."),
            Self::Mrcache => {
                let include = format!("-I{}/include", mrcache_ctest::prefix().display());
                let flags = [include].into_iter().chain(mrcache_ctest::link_shared());
                compile("mrcache", &self.path(), &flags.map(Into::into).collect::<Vec<_>>());
                return Ok(());
            }
        };
        let ask = |questions: &[&str]| {
            let mut command = Command::new("pkg-config");
            command
                .envs(self.library_dir().map(|dir| ("PKG_CONFIG_LIBDIR", dir.join("pkgconfig"))));
            let answer = command.args(questions).arg(package).output().ok()?;
            answer.status.success().then(|| String::from_utf8_lossy(&answer.stdout).into_owned())
        };
        let found = ask(&["--modversion"]).filter(|found| found.starts_with(version));
        let flags = found.and_then(|_| ask(&["--cflags", "--libs"]));
        let flags = flags.ok_or(format!("{} is not installed, with its headers", self.name()))?;
        // The peers' headers do not pass our warnings.
        let flags = flags.split_whitespace().map(|flag| match flag.strip_prefix("-I") {
            Some(dir) => format!("-isystem{dir}").into(),
            None => flag.into(),
        });
        let mut flags: Vec<OsString> = flags.collect();
        flags.extend(self.library_dir().map(|dir| format!("-Wl,-rpath,{}", dir.display()).into()));
        flags.extend((self == Self::OpenMpi).then(|| "-lopen-pal".into()));
        // Debian's libfabric brings in libraries whose exit handlers outlive a `dlclose`.
        flags.extend((self == Self::Libfabric).then(|| "-Wl,-z,nodelete".into()));
        compile(source, &self.path(), &flags);
        Ok(())
    }
}

fn output(name: &str) -> PathBuf {
    scratch_dir("coexistence").join(format!("{name}.so"))
}

/// A library from `c/` that needs no other. [`are_ready`] builds it.
pub fn plain(name: &str) -> PathBuf {
    output(name)
}

/// Compiling is slow in the guest, so it is done only if a source is newer.
fn compile(source: &str, to: &Path, flags: &[OsString]) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let dir = workspace_root().join("mrcache-peers/tests/coexistence/c");
    let source = dir.join(format!("{source}.c"));
    let changed = |path: &Path| path.metadata().and_then(|status| status.modified()).ok();
    let inputs = [&source, &dir.join("peer.h"), &env::current_exe().unwrap()];
    if inputs.iter().any(|input| changed(input) > changed(to)) {
        run(cc().args(["-shared", "-fPIC", "-o"]).arg(to).arg(source).args(flags));
    }
}

/// Builds what a test of these peers needs, or says why the test is skipped.
pub fn are_ready(peers: &[Peer]) -> bool {
    if env::var_os(PART).is_some() {
        return true;
    }
    ["buffer", "interposer"].iter().for_each(|name| compile(name, &plain(name), &[]));
    let pins = if peers == [Peer::Libfabric] { Ok(()) } else { try_pins() };
    let ready = pins.and_then(|()| peers.iter().try_for_each(|peer| peer.build()));
    ready.inspect_err(|why| skip(why)).is_ok()
}

/// Runs `body` in a process of its own. In a loop, it is given the `part` of each round.
pub fn in_process(peer: Peer, part: usize, variables: &[(&str, &str)], body: impl FnOnce(usize)) {
    let prepare = |command: &mut Command| {
        command.env(PART, part.to_string()).envs(variables.iter().copied());
        command.envs(peer.library_dir().map(|dir| ("LD_LIBRARY_PATH", dir)));
        command.envs([
            // One heap, which stays where it is.
            ("MALLOC_ARENA_MAX", "1"),
            ("MALLOC_TOP_PAD_", "67108864"),
            ("MALLOC_TRIM_THRESHOLD_", "1073741824"),
            ("FI_PROVIDER", "verbs"),
            ("IPATH_NO_BACKTRACE", "1"),
            // One rank, with no daemon and no network.
            ("OMPI_MCA_ess_singleton_isolated", "1"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self"),
            ("OMPI_MCA_osc", "^ucx"),
            ("OMPI_MCA_mtl", "^ofi,psm,psm2"),
            ("OMPI_MCA_mpi_leave_pinned", "1"),
        ]);
    };
    testkit::isolated_with(prepare, || body(env::var(PART).unwrap().parse().unwrap()));
}

/// Runs `body` in a process of its own, if the peers are installed.
pub fn with(peers: &[Peer], variables: &[(&str, &str)], body: impl FnOnce()) {
    if are_ready(peers) {
        in_process(peers[0], 0, variables, |_| body());
    }
}

/// Whether this is the guest, which is the one place where libfabric's tests open a connection.
pub fn is_guest() -> bool {
    let parent = std::fs::read_to_string("/sys/class/infiniband/rxe0/parent").unwrap_or_default();
    let is_guest = parent.trim() == "dummy0";
    if !is_guest {
        skip("it needs `cargo xtask guest`");
    }
    is_guest
}
