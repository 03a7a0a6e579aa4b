//! The thread that reads events. It is on the event path: the thread that waits for it may hold
//! any lock, so once it has started it does not allocate, free, lock, log or panic. It never ends.
//!
//! A thread resumes as soon as its event is read, which is before the event is published. So the
//! reader makes [`BATCHES`] odd before it reads, and even again after it has published. Whoever
//! sees it even, or sees it move on, knows that every event read before is published.
//!
//! `hold_hits` marks the same span in a word that hits load anyway. That only sends them here,
//! because a waiter could find that word marked every time it looks, in one batch after another.

use crate::discards;
use crate::sys::{self, Message};
use monitor_core::support::hold_hits;
use monitor_core::{AddrRange, Cause, Event, notify};
use mrcache_process::{Bell, Thread, nap};
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

/// The reader calls only inline subscribers, which are written to fit a signal handler's stack.
const STACK: usize = 512 << 10;

/// Hits load it, so it shares its cache line with nothing.
#[repr(align(128))]
struct Batches(AtomicUsize);

static BATCHES: Batches = Batches(AtomicUsize::new(0));

/// A reading and publishing of events that is under way.
#[derive(Clone, Copy)]
pub(crate) struct Batch(usize);

impl Batch {
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        let batches = BATCHES.0.load(Acquire);
        (batches % 2 == 1).then_some(Self(batches))
    }

    pub(crate) fn is_over(self) -> bool {
        BATCHES.0.load(Acquire) != self.0
    }
}

/// How a starting reader reports back. It is never freed, since the reader must not free.
#[derive(Default)]
pub(crate) struct Launch {
    /// [`Self::PENDING`], 0 or an `errno`.
    outcome: AtomicI32,
    bell: Bell,
}

impl Launch {
    const PENDING: i32 = -1;

    /// Starts the reader, and returns once it is past everything that could block.
    pub(crate) fn start_reader(&'static self, fd: RawFd) -> io::Result<()> {
        BATCHES.0.store(0, SeqCst); // A fork may have caught the parent's reader in a batch.
        self.outcome.store(Self::PENDING, SeqCst);
        let thread = Thread::spawn_with_stack(c"mrcache-uffd", STACK, move || {
            let errno = prepare(fd).err().map(|error| error.raw_os_error().unwrap_or(libc::EIO));
            self.outcome.store(errno.unwrap_or(0), SeqCst);
            self.bell.ring();
            if errno.is_none() {
                run(fd);
            }
        })?;
        let has_reported = || self.outcome.load(SeqCst) != Self::PENDING;
        while !has_reported() {
            self.bell.sleep_unless(has_reported, Some(Duration::from_millis(100)));
        }
        match self.outcome.load(SeqCst) {
            0 => Ok(()),
            errno => {
                thread.join();
                Err(io::Error::from_raw_os_error(errno))
            }
        }
    }
}

/// Closing the last descriptor would end every watch without a word. The program cannot reach
/// the copy in the reader's own table, and no child inherits it.
fn prepare(fd: RawFd) -> io::Result<()> {
    sys::keep_only(fd)?;
    sys::is_change_pending(fd)?; // It was not closed before we had our copy.
    sys::wait_for_message(fd, false)?;
    sys::read_messages(fd, &mut [Message::default()]).map(drop)
}

fn run(fd: RawFd) -> ! {
    let mut buffer = [Message::default(); 32];
    loop {
        let waited = sys::wait_for_message(fd, true);
        BATCHES.0.fetch_add(1, SeqCst);
        let read = hold_hits(|| {
            sys::read_messages(fd, &mut buffer).map(|all| all.iter().for_each(publish))
        });
        BATCHES.0.fetch_add(1, SeqCst);
        if waited.is_err() || read.is_err() {
            nap(Duration::from_millis(1));
        }
    }
}

fn publish(message: &Message) {
    let [first, second, third] = message.arguments.map(|argument| argument as usize);
    let span = AddrRange::saturating(first, second.saturating_sub(first));
    match message.event {
        sys::EVENT_UNMAP => notify(Event::new(span, Cause::Unmapped)),
        sys::EVENT_REMOVE => {
            discards::note(span);
            notify(Event::new(span, Cause::Discarded));
        }
        sys::EVENT_REMAP => {
            // With `MREMAP_DONTUNMAP` no other event tells that the pages have left.
            notify(Event::new(AddrRange::saturating(first, third), Cause::Unmapped));
            notify(Event::new(AddrRange::saturating(second, third), Cause::Mapped));
        }
        _ => notify(Event::ANYTHING),
    }
}
