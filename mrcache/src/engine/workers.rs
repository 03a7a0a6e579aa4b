//! The threads that register for callers who must not wait.
//!
//! Each class of sizes has a queue and a thread of its own, which starts on the first request in
//! that class. So a request waits only behind those of about its own size.
#![expect(unsafe_code, reason = "a worker borrows its cache, which joins it before it closes")]

use super::instance::Instance;
use super::options::AcquireOptions;
use super::release::release;
use crate::index::Hold;
use crate::registrar::Request;
use crate::terms::{Error, ErrorKind};
use mrcache_process::gate::{self, Pass};
use mrcache_process::{Bell, Thread, generation, heap, is_generation};
use std::collections::VecDeque;
use std::mem;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

/// The sizes at which the second class and each later one begin.
const CLASSES: [usize; 4] = [1 << 20, 16 << 20, 256 << 20, 4 << 30];
/// A fork's handler may be waiting for a lock whose holder waits for the request, so this is short.
const WAIT_FOR_FORK: Duration = Duration::from_millis(100);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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

    fn is_wanted(&self) -> bool {
        matches!(*lock(&self.progress), Progress::Waiting(_))
    }

    fn end(&self, outcome: Result<Hold, Error>) {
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

struct Job {
    request: Request,
    options: AcquireOptions,
    /// Keeps the request's dma-buf open.
    _descriptor: Option<OwnedFd>,
    outcome: Arc<Outcome>,
}

/// The queue of one class, which its thread shares with the cache.
#[derive(Default)]
struct Queue {
    /// `None` once the cache is closing.
    jobs: Mutex<Option<VecDeque<Job>>>,
    bell: Bell,
}

type Worker = (Arc<Queue>, Thread);

/// The queue and the thread of each class that has had a request.
#[derive(Default)]
pub(super) struct Workers([Mutex<Option<Worker>>; CLASSES.len() + 1]);

/// A worker's way to its cache. It may be followed only while the worker's queue is open.
struct Borrowed(NonNull<Instance>);

// SAFETY: an instance is `Sync`.
unsafe impl Send for Borrowed {}

impl Instance {
    /// Has a worker serve the request, unless it is a hit.
    pub(crate) fn acquire_in_background(
        &self,
        mut request: Request,
        options: AcquireOptions,
    ) -> Result<Arc<Outcome>, Error> {
        let progress = Mutex::new(Progress::Waiting(None));
        let outcome =
            heap::arc(Outcome { generation: generation(), progress }).map_err(Error::no_memory)?;
        if let Ok(hold) = self.find(&request, &options) {
            outcome.end(Ok(hold));
            return Ok(outcome);
        }
        let _descriptor = request.keep_dmabuf_open().map_err(|cause| {
            Error::system("the dma-buf's descriptor cannot be duplicated", &cause)
                .on(request.range())
        })?;
        let queue = self.queue_for(request.range().len())?;
        if let Some(jobs) = &mut *lock(&queue.jobs) {
            jobs.try_reserve(1).map_err(|cause| Error::no_memory(cause.into()))?;
            jobs.push_back(Job { request, options, _descriptor, outcome: outcome.clone() });
        } else {
            return Err(closing());
        }
        queue.bell.ring();
        Ok(outcome)
    }

    fn queue_for(&self, len: usize) -> Result<Arc<Queue>, Error> {
        let mut worker = lock(&self.workers.0[CLASSES.partition_point(|least| *least <= len)]);
        if let Some((queue, _)) = &*worker {
            return Ok(queue.clone());
        }
        if self.is_closing.load(Relaxed) {
            return Err(closing());
        }
        let queue = Queue { jobs: Mutex::new(Some(VecDeque::new())), ..Queue::default() };
        let queue = heap::arc(queue).map_err(Error::no_memory)?;
        let (theirs, cache) = (queue.clone(), Borrowed(self.into()));
        let thread = Thread::spawn(c"mrcache-acquire", move || work(&theirs, &cache))
            .map_err(|cause| Error::system("cannot start a thread to register on", &cause))?;
        *worker = Some((queue.clone(), thread));
        Ok(queue)
    }

    /// Fails the requests that have not begun, and waits for the others. It must be called before
    /// the instance is dropped.
    pub(crate) fn stop_workers(&self) {
        self.is_closing.store(true, Relaxed);
        for worker in &self.workers.0 {
            let Some((queue, thread)) = lock(worker).take() else { continue };
            let jobs = lock(&queue.jobs).take();
            queue.bell.ring();
            jobs.into_iter().flatten().for_each(|job| job.outcome.end(Err(closing())));
            thread.join();
        }
    }
}

fn closing() -> Error {
    Error::new(ErrorKind::Closed, "the cache was closed before the registration began")
}

fn work(queue: &Queue, cache: &Borrowed) {
    // A callback that forks leaves this thread in a child, whose locks may be held.
    let generation = generation();
    while is_generation(generation) {
        let Some(next) = lock(&queue.jobs).as_mut().map(VecDeque::pop_front) else { return };
        let Some(mut job) = next else {
            let has_work = || lock(&queue.jobs).as_ref().is_none_or(|jobs| !jobs.is_empty());
            queue.bell.sleep_unless(has_work, None);
            continue;
        };
        // SAFETY: the queue was open, so the cache is there until it has joined this thread. If the
        // waker closes it on this very thread, the loop finds the queue closed.
        let cache = unsafe { cache.0.as_ref() };
        if job.outcome.is_wanted() {
            let pass = Pass::after_forks(WAIT_FOR_FORK, || false);
            if gate::is_exiting() {
                return;
            }
            let outcome = cache.acquire(&mut job.request, &job.options);
            drop(pass);
            job.outcome.end(outcome);
        }
    }
}
