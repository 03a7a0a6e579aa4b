//! Ending a process group that hangs, but not one that is only kept from the processors.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a test may take on a machine that has nothing else to do.
const LIMIT: Duration = Duration::from_secs(180);
/// A busy machine stretches the limit, up to this many times.
const MOST_STRETCH: f64 = 10.0;

pub(crate) struct Watchdog {
    finished: Sender<()>,
    thread: JoinHandle<bool>,
}

impl Watchdog {
    /// Watches the process group that the caller has made for a child.
    pub(crate) fn over_group(group: u32) -> Self {
        Self::with_limit(group, LIMIT)
    }

    fn with_limit(group: u32, limit: Duration) -> Self {
        let ((finished, has_finished), start) = (mpsc::channel(), Instant::now());
        let thread = thread::spawn(move || {
            while has_finished.recv_timeout(limit / 6) == Err(Timeout) {
                if start.elapsed() > limit.mul_f64(stretch(group)) {
                    // SAFETY: the group is the child's.
                    unsafe { libc::kill(-group.cast_signed(), libc::SIGKILL) };
                    return true;
                }
            }
            false
        });
        Self { finished, thread }
    }

    /// Ends the watch, and says whether the group was killed.
    pub(crate) fn has_struck(self) -> bool {
        drop(self.finished);
        self.thread.join().expect("the watchdog does not panic")
    }
}

/// How many times longer the group's work has taken because its threads waited for a processor.
/// `schedstat` starts with the nanoseconds that a thread has run, and those that it has waited.
fn stretch(group: u32) -> f64 {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let is_member = |process: &fs::DirEntry| {
        let id = process.file_name().to_string_lossy().parse();
        // SAFETY: the call only reads.
        id.is_ok_and(|id| unsafe { libc::getpgid(id) } == group.cast_signed())
    };
    let threads =
        list("/proc".into()).filter(is_member).flat_map(|it| list(it.path().join("task")));
    let (mut ran, mut waited) = (1.0, 0.0);
    for stat in threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok()) {
        let mut times = stat.split(' ').map(|time| time.parse().unwrap_or(0.0));
        ran += times.next().unwrap_or(0.0);
        waited += times.next().unwrap_or(0.0);
    }
    f64::min((ran + waited) / ran, MOST_STRETCH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command};

    fn start(script: &str) -> Child {
        Command::new("sh").args(["-c", script]).process_group(0).spawn().unwrap()
    }

    #[test]
    fn a_group_that_sleeps_or_spins_for_ever_is_killed() {
        for script in ["sleep 1000", "while :; do :; done"] {
            let mut child = start(script);
            let watchdog = Watchdog::with_limit(child.id(), Duration::from_millis(60));
            assert!(!child.wait().unwrap().success() && watchdog.has_struck());
        }
    }

    #[test]
    fn waiting_for_a_processor_stretches_the_limit() {
        // SAFETY: the call only reads.
        let processor = unsafe { libc::sched_getcpu() };
        let spin = format!("taskset -c {processor} sh -c 'while :; do :; done'");
        let mut child = start(&format!("{spin} & {spin} & {spin}"));
        let watchdog = Watchdog::with_limit(child.id(), Duration::from_millis(300));
        crate::eventually("three loops take turns", || stretch(child.id()) > 2.0);
        assert!(!child.wait().unwrap().success() && watchdog.has_struck());
    }
}
