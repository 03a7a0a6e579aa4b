//! The threads that register for callers who must not wait.
//!
//! Each class of sizes has a queue and a thread of its own, which starts on the first request in
//! that class. So a request waits only behind those of about its own size.
#![expect(unsafe_code, reason = "a worker borrows its cache, which joins it before it closes")]

use super::instance::Instance;
use super::jobs::{Job, Outcome, Queue};
use super::options::AcquireOptions;
use crate::registrar::Request;
use crate::terms::{Error, ErrorKind};
use mrcache_process::gate::{self, Pass};
use mrcache_process::{Thread, generation, heap, is_generation, lock};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A fork's handler may be waiting for a lock whose holder waits for the request, so this is short.
const WAIT_FOR_FORK: Duration = Duration::from_millis(100);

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
        let outcome = heap::arc(Outcome::waiting()).map_err(Error::no_memory)?;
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
        let mut worker = lock(self.workers.for_len(len));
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
        for worker in self.workers.all() {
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
