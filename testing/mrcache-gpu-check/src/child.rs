//! Running a scenario's process for a bounded time, whatever becomes of it.
//!
//! A process that is stuck inside a driver may outlast `SIGKILL`. So nothing here blocks on it, and
//! it writes to files in memory: a pipe would keep its reader waiting.

use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// How long a process gets to go once it has been killed.
pub const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum End {
    Exited(ExitStatus),
    Killed,
    /// It is still there, under this process ID.
    Unkillable(u32),
}

pub struct Run {
    pub end: End,
    pub stdout: String,
    pub stderr: String,
}

/// Takes no longer than `limit` and [`GRACE`].
pub fn run(command: &mut Command, limit: Duration) -> Result<Run> {
    run_with(command, limit, Child::kill)
}

fn run_with(
    command: &mut Command,
    limit: Duration,
    kill: fn(&mut Child) -> io::Result<()>,
) -> Result<Run> {
    let (stdout, stderr) = (memory_file()?, memory_file()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.spawn().context("cannot start a scenario")?;
    let end = match wait(&mut child, limit)? {
        Some(status) => End::Exited(status),
        None if kill(&mut child).is_ok() && wait(&mut child, GRACE)?.is_some() => End::Killed,
        None => End::Unkillable(child.id()),
    };
    Ok(Run { end, stdout: text_of(&stdout)?, stderr: text_of(&stderr)? })
}

fn wait(child: &mut Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let started = Instant::now();
    while child.try_wait()?.is_none() && started.elapsed() < limit {
        thread::sleep(Duration::from_millis(2));
    }
    Ok(child.try_wait()?)
}

fn memory_file() -> Result<File> {
    // SAFETY: the name is a C string. glibc 2.17 has no function for the call.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"said".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(fd >= 0, "memfd_create: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd as i32) })
}

fn text_of(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hanging() -> Command {
        let mut command = Command::new("sleep");
        command.arg("600");
        command
    }

    #[test]
    fn what_a_child_says_is_kept() {
        let script = ["-c", "echo out; echo err >&2; exit 3"];
        let run = run(Command::new("sh").args(script), Duration::from_secs(600)).unwrap();
        assert!(matches!(run.end, End::Exited(status) if status.code() == Some(3)));
        assert_eq!((&*run.stdout, &*run.stderr), ("out\n", "err\n"));
    }

    #[test]
    fn a_child_that_hangs_is_killed() {
        assert_eq!(run(&mut hanging(), Duration::ZERO).unwrap().end, End::Killed);
    }

    #[test]
    fn a_child_that_outlasts_its_killing_is_left_behind() {
        let run = run_with(&mut hanging(), Duration::ZERO, |_| Ok(())).unwrap();
        let End::Unkillable(id) = run.end else { panic!("it has ended as {:?}", run.end) };
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(id as i32, libc::SIGKILL) }, 0);
    }
}
