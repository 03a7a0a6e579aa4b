//! One scenario on one registrar, allocator and monitor set, in a process of its own.

use crate::child::die_after;
use crate::outcome::{Attempt, Setback};
use crate::trial::Trial;
use crate::{
    ALLOCATORS, Allocator, BACKENDS, Backend, MONITOR_SETS, MonitorSet, Outcome, Scenario,
};
use std::ffi::CString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fmt, io, thread};

const WATCHDOG: Duration = Duration::from_secs(120);
const ATTEMPTS: usize = 20;
/// The lock limit of an ordinary user.
const LOCK_LIMIT: u64 = 8 << 20;

/// A place in the matrix.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    /// What happens to the pages.
    pub scenario: Scenario,
    /// What pins them.
    pub backend: &'static Backend,
    /// What serves `malloc`.
    pub allocator: &'static Allocator,
    /// What watches them.
    pub set: &'static MonitorSet,
}

/// What came of a cell.
#[derive(Debug)]
pub struct Finding {
    /// The cell.
    pub cell: Cell,
    /// What happened.
    pub outcome: Outcome,
    /// Why, if there was no verdict. One line.
    pub detail: String,
}

impl Cell {
    /// The whole matrix.
    pub fn all() -> impl Iterator<Item = Self> {
        Scenario::all().flat_map(|scenario| {
            BACKENDS.iter().flat_map(move |backend| {
                ALLOCATORS.iter().flat_map(move |allocator| {
                    MONITOR_SETS.iter().map(move |set| Self { scenario, backend, allocator, set })
                })
            })
        })
    }

    /// The cell with these [`words`](Self::words).
    pub fn named(words: &[String]) -> Option<Self> {
        let [scenario, backend, allocator, set] = words else { return None };
        Some(Self {
            scenario: Scenario::all().find(|each| each.name() == *scenario)?,
            backend: BACKENDS.iter().find(|each| each.name == backend)?,
            allocator: ALLOCATORS.iter().find(|each| each.name == allocator)?,
            set: MONITOR_SETS.iter().find(|each| each.name == set)?,
        })
    }

    /// The names of its scenario, registrar, allocator and monitor set.
    pub fn words(&self) -> [String; 4] {
        [&self.scenario.name(), self.backend.name, self.allocator.name, self.set.name]
            .map(Into::into)
    }

    /// What must come of it here.
    pub fn expected(&self) -> Outcome {
        match self.scenario.expected(self.set) {
            Outcome::NotApplicable => Outcome::NotApplicable,
            // tcmalloc has an `mmap` of its own, which UCX does not hear.
            _ if self.set.name == "ucx" && self.allocator.name == "tcmalloc" => Outcome::Refused,
            outcome => outcome,
        }
    }

    /// Runs it in this process, which it leaves fit for nothing else, and prints the result.
    pub fn run_here(&self) {
        match self.attempt() {
            Ok(outcome) => println!("{outcome}:"),
            Err(Setback::Skip(why)) => println!("{}:{why}", Outcome::Skipped),
            Err(Setback::Fail(why)) => println!("{}:{why}", Outcome::Failed),
            Err(Setback::Again(why)) => println!("{}:{ATTEMPTS} times {why}", Outcome::Failed),
        }
    }

    fn attempt(&self) -> Attempt {
        if self.set.needs_ucx() {
            load_ucx()?;
        }
        enter_process(self.allocator, WATCHDOG)?;
        self.set.restrict();
        let route = self.scenario.route;
        let mut trial = Trial::new(self.backend, self.set, route, self.expected());
        match trial.open() {
            Err(Setback::Skip(why))
                if trial.expected == Outcome::Refused && why.contains("did not hear") =>
            {
                return Ok(Outcome::Refused);
            }
            opened => opened?,
        }
        let mut attempt = || (self.scenario.way.act)(&mut trial);
        (1..ATTEMPTS)
            .map(|_| attempt())
            .find(|result| !matches!(result, Err(Setback::Again(_))))
            .unwrap_or_else(attempt)
    }

    /// Runs it through `program`, which is this crate's.
    fn run(self, program: &Path) -> Finding {
        if self.expected() == Outcome::NotApplicable {
            let (major, minor) = self.scenario.way.since;
            let detail = format!("needs Linux {major}.{minor}");
            return Finding { cell: self, outcome: Outcome::NotApplicable, detail };
        }
        let mut command = Command::new(program);
        self.allocator.preload_into(command.arg("cell").args(self.words()));
        let (outcome, detail) = interpret(command.stdin(Stdio::null()).output());
        Finding { cell: self, outcome, detail }
    }
}

/// Loads the `libucs.so.0` that `TESTKIT_UCS` names. Its constructor hooks libc.
fn load_ucx() -> Attempt<()> {
    let path = env::var("TESTKIT_UCS").unwrap_or_default();
    let name = CString::new(path.as_str()).expect("a variable has no NUL");
    // SAFETY: no other thread of ours is running yet.
    if path.is_empty() || unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null() {
        return Err(Setback::Skip(format!("TESTKIT_UCS=`{path}` is not UCX 1.22's libucs.so.0")));
    }
    Ok(())
}

/// Arms the watchdog and becomes an ordinary user, in a process that was started for one job.
pub(crate) fn enter_process(allocator: &Allocator, watchdog: Duration) -> Attempt<()> {
    allocator.check_loaded().map_err(Setback::Skip)?;
    if is_root() {
        testkit::drop_privileges(LOCK_LIMIT);
    } else if mrcache::lock_limit().is_some_and(|limit| limit < LOCK_LIMIT as usize) {
        return Err(Setback::Skip("the lock limit is below 8 MiB; see `ulimit -l`".into()));
    }
    Ok(die_after(watchdog)?)
}

fn is_root() -> bool {
    // SAFETY: no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Reads what such a process printed: an outcome, a colon and some text.
pub(crate) fn interpret(output: io::Result<Output>) -> (Outcome, String) {
    let Output { status, stdout, stderr } = match output {
        Ok(output) => output,
        Err(error) => return (Outcome::Failed, format!("it cannot be started: {error}")),
    };
    let (said, errors) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    let parsed = said.split_once(':').and_then(|(word, why)| Some((Outcome::named(word)?, why)));
    let (outcome, detail) = match parsed.filter(|_| status.success()) {
        Some((outcome @ (Outcome::Failed | Outcome::Uncached), why)) => {
            (outcome, format!("{why} {errors}"))
        }
        Some((outcome, why)) => (outcome, why.into()),
        None if status.signal() == Some(libc::SIGKILL) => {
            (Outcome::Failed, format!("killed, presumably by the watchdog: {said} {errors}"))
        }
        None => (Outcome::Failed, format!("{status}: {said} {errors}")),
    };
    (outcome, detail.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Runs the cells, and passes each one's number and finding to `report`.
pub fn run_cells(
    program: &Path,
    cells: impl Iterator<Item = Cell> + Send,
    report: impl FnMut(usize, Finding) + Send,
) {
    // A job may pin two huge pages. Root's jobs each become a user; others share one lock limit.
    let jobs = if is_root() { 2 } else { 1 };
    let (cells, report) = (Mutex::new(cells.enumerate()), Mutex::new(report));
    let next = || cells.lock().expect("no job panics").next();
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some((number, cell)) = next() {
                    let finding = cell.run(program);
                    report.lock().expect("no job panics")(number, finding);
                }
            });
        }
    });
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (words, expected) = (self.cell.words().join("\t"), self.cell.expected());
        write!(f, "{words}\t{expected}\t{}\t{}", self.outcome, self.detail)
    }
}
