//! Forked children, and the watchdog of a process.

use crate::outcome::{Attempt, require};
use crate::route::Route;
use crate::span::checked;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{fs, io, mem, ptr};

#[must_use]
pub(crate) struct Child(libc::pid_t);

/// Runs `body` in a child, which dies with the calling thread.
pub(crate) fn fork(route: Route, body: impl FnOnce() -> Attempt<()>) -> io::Result<Child> {
    // SAFETY: the child runs the body and exits.
    unsafe {
        let pid = if route == Route::Libc {
            checked(libc::fork())?
        } else {
            // Without the handlers, the child could inherit a lock of the allocator's.
            testkit::eventually("the other threads sleep", others_sleep);
            route.call(libc::SYS_clone, &[libc::SIGCHLD as usize])? as libc::pid_t
        };
        if pid == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
            let result = catch_unwind(AssertUnwindSafe(body));
            if let Ok(Err(setback)) = &result {
                // Another thread may have held the lock of `stderr`.
                let text = format!("in the child: {setback:?}\n");
                libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
            }
            libc::_exit((!matches!(result, Ok(Ok(())))).into());
        }
        Ok(Child(pid))
    }
}

impl Child {
    pub(crate) fn wait(self) -> Attempt<()> {
        let mut status = 0;
        // SAFETY: the child is ours.
        while let Err(error) = checked(unsafe { libc::waitpid(self.0, &mut status, 0) }) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error.into());
            }
        }
        require(status == 0, &format!("the child succeeds (wait status {status:#x})"))
    }
}

/// The ids of this process's threads.
pub(crate) fn threads() -> impl Iterator<Item = libc::pid_t> {
    let tasks = fs::read_dir("/proc/self/task").expect("/proc is mounted");
    tasks.filter_map(|task| task.ok()?.file_name().to_str()?.parse().ok())
}

fn others_sleep() -> bool {
    let is_awake = |thread: &libc::pid_t| {
        fs::read_to_string(format!("/proc/self/task/{thread}/stat"))
            .is_ok_and(|stat| !stat.contains(") S "))
    };
    threads().filter(is_awake).count() == 1
}

/// Has the kernel kill this process after `limit`, whatever its threads are stuck in.
pub(crate) fn die_after(limit: Duration) -> io::Result<()> {
    // SAFETY: the structures are valid when zeroed, and outlive the calls.
    unsafe {
        let (mut event, mut time): (libc::sigevent, libc::itimerspec) = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        time.it_value.tv_sec = limit.as_secs() as _;
        let mut timer = mem::zeroed();
        checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
        checked(libc::timer_settime(timer, 0, &time, ptr::null_mut())).map(drop)
    }
}
