//! Ending the child of a bare `clone` with the program's last thread.
//!
//! When the function that was given to `clone` returns, libc ends just that thread, and expects
//! the process to end with it. glibc's count of threads plays no part, so our threads would keep the
//! child alive. In such a process alone, one more thread looks for the moment at which only ours are left.

use crate::fork::PerProcess;
use crate::os::kernel::{nap, read_file};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(50);

/// The library's threads in a bare clone. Each is counted for less than its whole life.
#[derive(Default)]
pub(super) struct Threads {
    started: AtomicU64,
    ended: AtomicU64,
    is_watched: AtomicBool,
}

static THREADS: PerProcess<Threads> = PerProcess::new();

/// Counts a thread that the caller has just created, if the process is a bare clone. If it returns
/// the counts, the caller must have a thread [`watch`](Threads::watch) them.
pub(super) fn thread_has_started() -> Option<&'static Threads> {
    let threads = THREADS.peek().or_else(|| is_bare_clone().then(|| THREADS.get().ok())?)?;
    threads.started.fetch_add(1, SeqCst);
    (!threads.is_watched.swap(true, SeqCst)).then_some(threads)
}

pub(super) fn thread_is_ending() {
    THREADS.peek().inspect(|threads| _ = threads.ended.fetch_add(1, SeqCst));
}

/// Whether libc still takes the calling thread for the one that made the clone.
fn is_bare_clone() -> bool {
    let mut clock = 0;
    // SAFETY: the first call only writes the clock, which the kernel numbers after the thread's id.
    unsafe {
        libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) == 0
            && libc::c_long::from(!(clock >> 3)) != libc::syscall(libc::SYS_gettid)
    }
}

impl Threads {
    /// Leaves the watch to whoever starts the next thread.
    pub(super) fn leave_unwatched(&self) {
        self.is_watched.store(false, SeqCst);
    }

    /// It opens no file while the program runs, which could take a number that the program counts on.
    pub(super) fn watch(&self) {
        let counts = || (self.started.load(SeqCst), self.ended.load(SeqCst));
        loop {
            nap(INTERVAL);
            let before @ (started, ended) = counts();
            let Some(all) = count_threads() else { return };
            // The first thread is listed until the process ends. Its links go when it does.
            if all + ended == started + 1 && counts() == before && has_first_thread_ended() {
                // SAFETY: no thread of the program is left to mind.
                unsafe { libc::_exit(first_threads_status().unwrap_or(0)) };
            }
        }
    }
}

fn count_threads() -> Option<u64> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call fills the structure when it succeeds.
    let links = unsafe {
        (libc::stat(c"/proc/self/task".as_ptr(), status.as_mut_ptr()) == 0)
            .then(|| status.assume_init().st_nlink)?
    };
    (links as u64).checked_sub(2)
}

fn has_first_thread_ended() -> bool {
    // SAFETY: the name is a C string, and the buffer has the one byte.
    let len = unsafe { libc::readlink(c"/proc/self/exe".as_ptr(), [0].as_mut_ptr(), 1) };
    len < 0 && std::io::Error::last_os_error().kind() == std::io::ErrorKind::NotFound
}

/// It is field 52 of `stat`, in the form that `wait` gives. The second field is a name in brackets.
fn first_threads_status() -> Option<libc::c_int> {
    let mut buffer = [0; 1200];
    let (_, from_third) = read_file(c"/proc/self/stat", &mut buffer).ok()?.rsplit_once(')')?;
    Some(libc::WEXITSTATUS(from_third.split_whitespace().nth(52 - 3)?.parse().ok()?))
}
