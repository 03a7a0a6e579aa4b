//! Requests that are served on the cache's own threads.

mod recorder;

use mrcache::{
    Access, AcquireOptions, Acquiring, AddrRange, Cache, Error, ErrorKind, Handle, RegistrarError,
};
use recorder::{Probe, Recorder, key, open, pages};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use testkit::{eventually, in_fork, isolated};

const LARGE: usize = 1 << 16;

fn ask(cache: &Cache<Recorder>, range: AddrRange) -> Acquiring<Recorder> {
    cache
        .acquire_in_background(
            range.start(),
            range.len(),
            Access::LOCAL_WRITE,
            AcquireOptions::new(),
        )
        .unwrap()
}

fn poll(asked: &mut Acquiring<Recorder>, waker: &Waker) -> Poll<Result<Handle<Recorder>, Error>> {
    Pin::new(asked).poll(&mut Context::from_waker(waker))
}

/// An executor that polls again only when it has been woken.
fn wait(mut asked: Acquiring<Recorder>) -> Result<Handle<Recorder>, Error> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        match poll(&mut asked, &waker) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}

/// Starts a large request, and keeps it and later large ones in the registrar until the sender goes.
fn begin_large(cache: &Cache<Recorder>, probe: &Probe) -> (Acquiring<Recorder>, Sender<()>) {
    let (sender, receiver) = channel();
    let receiver = Mutex::new(receiver);
    probe.on_register(move |request| {
        if request.range().len() == pages(0, LARGE).len() {
            _ = receiver.lock().unwrap().recv();
        }
        Ok(())
    });
    let large = ask(cache, pages(0, LARGE));
    eventually("the large request begins", || cache.counters().misses == 1);
    (large, sender)
}

#[test]
fn a_miss_is_registered_on_another_thread_and_a_hit_is_ready_at_once() {
    isolated(|| {
        let ((cache, probe), caller) = (open(""), thread::current().id());
        probe.on_register(move |request| match request.range() == pages(0, 1) {
            true if thread::current().id() != caller => Ok(()),
            _ => Err(RegistrarError::new(libc::EPERM, "not this")),
        });
        assert_eq!(*wait(ask(&cache, pages(0, 1))).unwrap().key(), 1);
        let hit = poll(&mut ask(&cache, pages(0, 1)), Waker::noop());
        assert_eq!(hit.map(|handle| *handle.unwrap().key()), Poll::Ready(1));
        assert_eq!(wait(ask(&cache, pages(1, 1))).unwrap_err().errno(), Some(libc::EPERM));
        assert_eq!((cache.counters().hits, cache.counters().misses), (1, 2));
    });
}

#[test]
fn a_small_request_waits_behind_no_large_one() {
    isolated(|| {
        let (cache, probe) = open("");
        let (mut large, gate) = begin_large(&cache, &probe);
        let queued = ask(&cache, pages(LARGE, LARGE));
        assert_eq!(*wait(ask(&cache, pages(3 * LARGE, 1))).unwrap().key(), 1);
        assert!(poll(&mut large, Waker::noop()).is_pending());
        drop(gate);
        assert_eq!([large, queued].map(|asked| *wait(asked).unwrap().key()), [2, 3]);
    });
}

#[test]
fn a_small_request_is_merged_into_no_large_registration() {
    isolated(|| {
        let (cache, _) = open("");
        for (first, count, merged) in
            [(0, LARGE, pages(LARGE - 1, 2)), (2 * LARGE, 4, pages(2 * LARGE, 5))]
        {
            key(&cache, pages(first, count));
            assert_eq!(wait(ask(&cache, pages(first + count - 1, 2))).unwrap().range(), merged);
        }
    });
}

#[test]
fn a_dropped_request_is_cached_if_it_has_begun_and_else_never_made() {
    isolated(|| {
        let (cache, probe) = open("");
        let (begun, gate) = begin_large(&cache, &probe);
        drop((begun, ask(&cache, pages(LARGE, LARGE))));
        drop(gate);
        drop(wait(ask(&cache, pages(2 * LARGE, LARGE))).unwrap());
        assert_eq!((key(&cache, pages(0, LARGE)), probe.get().made), (1, 2));
        cache.flush().unwrap();
        assert_eq!(probe.live(), 0);
    });
}

#[test]
fn closing_waits_for_what_has_begun_and_fails_the_rest() {
    isolated(|| {
        let (cache, probe) = open("");
        let (begun, gate) = begin_large(&cache, &probe);
        let queued = ask(&cache, pages(LARGE, LARGE));
        let closer = thread::spawn(|| drop(cache));
        assert_eq!(wait(queued).unwrap_err().kind(), ErrorKind::Closed);
        drop(gate);
        closer.join().unwrap();
        assert_eq!(probe.live(), 1);
        drop(wait(begun).unwrap());
        assert!(probe.get().dropped);
    });
}

#[test]
fn a_waker_may_close_the_cache() {
    struct Close(Mutex<Option<Cache<Recorder>>>);
    impl Wake for Close {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
        }
    }
    isolated(|| {
        let (cache, probe) = open("");
        let (mut large, gate) = begin_large(&cache, &probe);
        let close = Arc::new(Close(Mutex::new(Some(cache))));
        assert!(poll(&mut large, &close.clone().into()).is_pending());
        drop(gate);
        eventually("the cache is closed", || close.0.lock().unwrap().is_none());
        drop(large);
        assert!(probe.get().dropped);
    });
}

#[test]
fn a_forked_child_fails_its_parents_requests_and_makes_its_own() {
    isolated(|| {
        let (cache, _) = open("");
        drop(wait(ask(&cache, pages(0, 1))));
        let mut inherited = ask(&cache, pages(0, 1));
        in_fork(|| {
            let outcome = poll(&mut inherited, Waker::noop());
            assert_eq!(outcome.map(|it| it.unwrap_err().kind()), Poll::Ready(ErrorKind::Forked));
            assert_eq!(*wait(ask(&cache, pages(0, 1))).unwrap().key(), 2);
        });
    });
}

#[test]
fn the_callers_dma_buf_may_be_closed_at_once() {
    isolated(|| {
        let (cache, probe) = open("");
        let (_large, gate) = begin_large(&cache, &probe);
        probe.on_register(|request| {
            request.export_dmabuf().map(drop).map_err(|_| RegistrarError::new(libc::EBADF, ""))
        });
        let (file, range) = (std::fs::File::open("/proc/self/exe").unwrap(), pages(LARGE, LARGE));
        // SAFETY: the file is open until the call has returned.
        let options = unsafe { AcquireOptions::new().dmabuf(file.as_raw_fd(), 0) };
        let asked =
            cache.acquire_in_background(range.start(), range.len(), Access::LOCAL_READ, options);
        drop((file, gate));
        assert_eq!(*wait(asked.unwrap()).unwrap().key(), 2);
    });
}

#[test]
fn a_cache_without_a_background_refuses() {
    let asked = open("background=off").0.acquire_in_background(
        4096,
        1,
        Access::LOCAL_READ,
        AcquireOptions::new(),
    );
    assert!(asked.unwrap_err().to_string().contains("background=off"));
}
