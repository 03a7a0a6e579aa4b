//! Loads that run for as long as they are asked to, with every pin judged.

mod allocating;
mod flaky;
mod gauges;
mod idle;
mod locked;
mod mix;
mod pace;
mod rounds;

use crate::cell::{enter_process, interpret};
use crate::outcome::{Attempt, Setback};
use crate::route::Route;
use crate::{ALLOCATORS, Allocator, Judge, MONITOR_SETS, MonitorSet, Outcome, sees_new_bytes};
use mrcache::{Access, Cache, Config, ErrorKind, Handle};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

pub use pace::Length;

/// A kind of work.
#[derive(Debug)]
pub struct Load {
    /// Its name on the command line.
    pub name: &'static str,
    allocators: &'static [Allocator],
    /// The monitor sets that promise to withstand it, and `manual` if that must go stale.
    sets: &'static [&'static str],
    /// Returns what it counted.
    run: fn(&MonitorSet, Length) -> Attempt<String>,
}

const GLIBC: &[Allocator] = ALLOCATORS.split_at(1).0;
const WATCHING: &[&str] = EVERY_SET.split_at(4).0;
const EVERY_SET: &[&str] = &["default", "uffd", "memhooks+uffd", "strict", "manual"];

/// Every load.
pub const LOADS: &[Load] = &[
    Load { name: "allocators", allocators: ALLOCATORS, sets: EVERY_SET, run: allocating::run },
    Load {
        name: "rounds-libc",
        allocators: GLIBC,
        sets: EVERY_SET,
        run: |set, length| rounds::run(set, length, Route::Libc),
    },
    Load {
        name: "rounds-inline",
        allocators: GLIBC,
        sets: &["default", "manual"],
        run: |set, length| rounds::run(set, length, Route::Inline),
    },
    Load {
        name: "rounds-unpatchable",
        allocators: GLIBC,
        sets: &["default", "uffd", "strict", "manual"],
        run: |set, length| rounds::run(set, length, Route::Unpatchable),
    },
    Load { name: "idle", allocators: GLIBC, sets: WATCHING, run: idle::run },
    Load { name: "locked", allocators: GLIBC, sets: EVERY_SET, run: locked::run },
    Load { name: "mix", allocators: GLIBC, sets: EVERY_SET, run: mix::run },
];

/// A load under one allocator and monitor set, in a process of its own.
#[derive(Clone, Copy, Debug)]
pub struct Soak {
    /// The work.
    pub load: &'static Load,
    /// What serves `malloc`.
    pub allocator: &'static Allocator,
    /// What watches the pages.
    pub set: &'static MonitorSet,
}

impl Soak {
    /// Every soak.
    pub fn all() -> impl Iterator<Item = Self> {
        LOADS.iter().flat_map(|load| {
            load.allocators.iter().flat_map(move |allocator| {
                let sets = MONITOR_SETS.iter().filter(|set| load.sets.contains(&set.name));
                sets.map(move |set| Self { load, allocator, set })
            })
        })
    }

    /// The names of its load, allocator and monitor set.
    pub fn words(&self) -> [String; 3] {
        [self.load.name, self.allocator.name, self.set.name].map(Into::into)
    }

    /// `Stale` for a control, which ends at its first stale pin.
    pub fn expected(&self) -> Outcome {
        if self.set.watches() { Outcome::Fresh } else { Outcome::Stale }
    }

    /// Runs it in this process, and prints the result.
    pub fn run_here(&self, length: Length) -> ! {
        let length = if self.set.watches() { length } else { Length::CONTROL };
        let backstop = length.seconds * 2 + length.rounds / 100 + 600;
        let entered = enter_process(self.allocator, Duration::from_secs(backstop));
        match entered.and_then(|()| (self.load.run)(self.set, length)) {
            Ok(counts) => end(Outcome::Fresh, &counts),
            Err(setback) => give_up(setback),
        }
    }

    /// Runs it through `program`, which is this crate's.
    pub fn run(&self, program: &Path, length: Length) -> (Outcome, String) {
        let mut command = Command::new(program);
        command.arg("load").args([length.seconds, length.rounds].map(|n| n.to_string()));
        self.allocator.preload_into(command.args(self.words()));
        interpret(command.stdin(Stdio::null()).output())
    }
}

/// Ends the process from any thread, whatever the others are doing.
fn end(outcome: Outcome, text: &str) -> ! {
    let line = format!("{outcome}:{text}\n");
    // SAFETY: the line outlives the write. `println` could wait for a lock in a forked child.
    unsafe {
        libc::write(libc::STDOUT_FILENO, line.as_ptr().cast(), line.len());
        libc::_exit(0)
    }
}

fn give_up(setback: Setback) -> ! {
    match setback {
        Setback::Skip(why) => end(Outcome::Skipped, &why),
        Setback::Fail(why) => end(Outcome::Failed, &why),
        Setback::Again(why) => end(Outcome::Failed, why),
    }
}

fn open<J: Judge>(options: &str) -> Attempt<(J, Cache<J::Registrar>)> {
    let (judge, registrar) = J::open().map_err(Setback::Skip)?;
    Ok((judge, Cache::new(registrar, Config::default().with_options(options)?)?))
}

/// Acquires `bytes`, and ends the process if the pin is stale. `None` if the registrar has no
/// room or fails on purpose.
fn check<J: Judge>(
    judge: &J,
    cache: &Cache<J::Registrar>,
    bytes: &mut [u8],
) -> Attempt<Option<Handle<J::Registrar>>> {
    match cache.acquire(bytes, Access::LOCAL_WRITE) {
        Ok(handle) => {
            check_held(judge, cache.registrar(), &handle, bytes);
            Ok(Some(handle))
        }
        // An ordinary user's processes share one limit.
        Err(error) if error.kind() == ErrorKind::LockLimit || flaky::is_cause_of(&error) => {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

fn check_held<J: Judge>(
    judge: &J,
    registrar: &J::Registrar,
    handle: &Handle<J::Registrar>,
    bytes: &mut [u8],
) {
    if !sees_new_bytes(judge, registrar, handle, bytes) {
        end(Outcome::Stale, &format!("{} bytes at {bytes:p} through {handle:?}", bytes.len()));
    }
}
