//! Which threads are inside a pass of the reclaimer. A registrar may call back, and must not then
//! wait for the pass that called it.
//!
//! This is no `thread_local!`, because in a loaded library glibc allocates that on first use, and
//! aborts if it cannot.

use crate::base::list::address;
use crate::engine::seats::thread_pointer;
use std::iter;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Lies on the stack of a thread that is inside. The head of the list belongs to no thread.
#[derive(Default)]
struct Mark {
    thread: usize,
    next: AtomicPtr<Mark>,
}

#[derive(Default)]
pub(crate) struct Nesting(Mutex<Mark>);

impl Nesting {
    pub(crate) fn inside<T>(&self, pass: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a Nesting, &'a Mark);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                let head = self.0.lock();
                marks(&head)
                    .find(|before| before.next.load(Relaxed) == address(self.1))
                    .inspect(|before| before.next.store(self.1.next.load(Relaxed), Relaxed));
            }
        }
        let head = self.lock();
        let mark = Mark { thread: thread_pointer(), next: head.next.load(Relaxed).into() };
        head.next.store(address(&mark), Relaxed);
        drop(head);
        let _leave = Leave(self, &mark);
        pass()
    }

    pub(crate) fn is_inside(&self) -> bool {
        marks(&self.lock()).any(|mark| mark.thread == thread_pointer())
    }

    fn lock(&self) -> MutexGuard<'_, Mark> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn marks<'a>(head: &'a MutexGuard<'_, Mark>) -> impl Iterator<Item = &'a Mark> {
    // SAFETY: a mark leaves the list, under the lock that we have, before its frame ends.
    iter::successors(Some(&**head), |mark| unsafe { mark.next.load(Relaxed).as_ref() })
}
