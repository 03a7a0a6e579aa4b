//! The requests that wait to be served in the background, and their outcomes.

use super::options::AcquireOptions;
use super::release::release;
use crate::index::Hold;
use crate::registrar::Request;
use crate::terms::{Error, ErrorKind};
use mrcache_process::{Bell, Thread, generation, is_generation, lock};
use std::collections::VecDeque;
use std::mem;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

/// The sizes at which the second class and each later one begin.
const CLASSES: [usize; 4] = [1 << 20, 16 << 20, 256 << 20, 4 << 30];

/// Where a worker leaves the outcome of one request.
pub(crate) struct Outcome {
    generation: u64,
    progress: Mutex<Progress>,
}

enum Progress {
    Waiting(Option<Waker>),
    Ended(Result<Hold, Error>),
    /// The caller has taken the outcome, or has given up.
    Gone,
}

impl Outcome {
    pub(super) fn waiting() -> Self {
        Self { generation: generation(), progress: Mutex::new(Progress::Waiting(None)) }
    }

    /// Takes the outcome, or else has `waker` woken when there is one.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<Result<Hold, Error>> {
        if !is_generation(self.generation) {
            let message = "the request was made by the parent of this forked process";
            return Poll::Ready(Err(Error::new(ErrorKind::Forked, message)));
        }
        // Cloning and dropping a waker run the caller's code, so neither is done under the lock.
        let waiting = Progress::Waiting(Some(waker.clone()));
        let mut progress = lock(&self.progress);
        let next = if matches!(*progress, Progress::Waiting(_)) { waiting } else { Progress::Gone };
        let before = mem::replace(&mut *progress, next);
        drop(progress);
        match before {
            Progress::Ended(outcome) => Poll::Ready(outcome),
            Progress::Waiting(_) | Progress::Gone => Poll::Pending,
        }
    }

    /// Gives the request up. A registration that has begun goes on, and is then released.
    pub(crate) fn cancel(&self) {
        if is_generation(self.generation) {
            let before = mem::replace(&mut *lock(&self.progress), Progress::Gone);
            if let Progress::Ended(Ok(hold)) = before {
                release(hold);
            }
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        matches!(*lock(&self.progress), Progress::Waiting(_))
    }

    pub(super) fn end(&self, outcome: Result<Hold, Error>) {
        let mut progress = lock(&self.progress);
        let Progress::Waiting(waker) = &mut *progress else {
            drop(progress);
            return outcome.map(release).unwrap_or_default();
        };
        let waker = waker.take();
        *progress = Progress::Ended(outcome);
        drop(progress);
        drop(catch_unwind(AssertUnwindSafe(|| waker.map(Waker::wake))));
    }
}

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) options: AcquireOptions,
    /// Keeps the request's dma-buf open.
    pub(super) _descriptor: Option<OwnedFd>,
    pub(super) outcome: Arc<Outcome>,
}

/// The queue of one class, which its thread shares with the cache.
#[derive(Default)]
pub(super) struct Queue {
    /// `None` once the cache is closing.
    pub(super) jobs: Mutex<Option<VecDeque<Job>>>,
    pub(super) bell: Bell,
}

type Worker = (Arc<Queue>, Thread);

/// The queue and the thread of each class that has had a request.
#[derive(Default)]
pub(super) struct Workers([Mutex<Option<Worker>>; CLASSES.len() + 1]);

impl Workers {
    pub(super) fn for_len(&self, len: usize) -> &Mutex<Option<Worker>> {
        &self.0[CLASSES.partition_point(|least| *least <= len)]
    }

    pub(super) fn all(&self) -> &[Mutex<Option<Worker>>] {
        &self.0
    }
}
