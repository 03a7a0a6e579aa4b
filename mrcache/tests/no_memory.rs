//! Each heap allocation fails in turn. That must end in an error or in uncached service: never in
//! an abort or a stale entry, and the next cache must work.

use mrcache::{
    Access, AcquireOptions, Cache, Config, Error, ErrorKind, MemoryKind, Registrar, RegistrarError,
    Request,
};
use std::io::Write;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};
use testkit::{FailingHeap, Pages, isolated, isolated_with, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

/// Registrars that exist, and registrations.
static ALIVE: AtomicIsize = AtomicIsize::new(0);

struct Numbering(AtomicUsize);

impl Numbering {
    fn new() -> Self {
        ALIVE.fetch_add(1, SeqCst);
        Self(0.into())
    }
}

impl Registrar for Numbering {
    /// Too large to be stored in the entry.
    type Key = [usize; 3];

    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError> {
        if request.access() == Access::REMOTE_ATOMIC {
            return Err(std::io::Error::from(std::io::ErrorKind::Unsupported).into());
        }
        ALIVE.fetch_add(1, SeqCst);
        Ok([self.0.fetch_add(1, SeqCst); 3])
    }

    fn deregister(&self, _: Self::Key) -> Result<(), RegistrarError> {
        ALIVE.fetch_sub(1, SeqCst);
        Ok(())
    }
}

impl Drop for Numbering {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, SeqCst);
    }
}

fn show(value: impl std::fmt::Display) {
    write!(&mut [0; 1024][..], "{value}").unwrap();
}

/// Returns the count of hits.
fn life_of_a_cache(options: &str) -> Result<u64, Error> {
    let cache = Cache::new(Numbering::new(), Config::from_env()?.with_options(options)?)?;
    let memory = Pages::new(4);
    let take = |page, len| cache.acquire_addr(memory.page(page), len, Access::LOCAL_WRITE);
    let old = take(0, 1)?;
    take(0, 1).map(drop)?;
    memory.discard(0, 1);
    mrcache::monitor::manual::report(old.range().hull(take(3, 1)?.range()).to_pages());
    assert_ne!(take(0, 1)?.key(), old.key());
    (1..4).try_for_each(|page| take(page, 1).map(drop))?; // These evict.
    let uncached = AcquireOptions::new().uncached();
    cache.acquire_with(memory.addr, 1, Access::LOCAL_READ, uncached)?.revoke()?;

    let on_device = AcquireOptions::new().kind(MemoryKind::Cuda);
    show(cache.acquire_with(memory.addr, 1, Access::LOCAL_READ, on_device).unwrap_err());
    show(cache.acquire_addr(memory.addr, 1, Access::REMOTE_ATOMIC).unwrap_err());
    show(take(0, usize::MAX).unwrap_err());
    show(cache.config().clone());
    cache.monitors().for_each(show);
    cache.flush()?;
    Ok(cache.counters().hits)
}

fn is_survived(monitors: &'static str) {
    let options = format!("max_entries=2,monitors={monitors}");
    let check = |outcome: Result<u64, Error>| {
        if let Err(error) = outcome {
            use ErrorKind::{MonitorUnavailable, RegistrarFull, System};
            assert!(matches!(error.kind(), System | MonitorUnavailable | RegistrarFull), "{error}");
        }
        assert_eq!(ALIVE.load(SeqCst), 0);
        assert_eq!(life_of_a_cache(&options).unwrap(), 1);
    };
    isolated_with(
        |child| _ = child.env("MRCACHE_BACKGROUND", "on"),
        || assert!(with_each_allocation_failing(|| life_of_a_cache(&options), check) > 10),
    );
}

#[test]
fn under_manual() {
    is_survived("manual");
}

#[test]
#[cfg(feature = "memhooks")]
fn under_the_hooks() {
    is_survived("memhooks");
}

#[test]
#[cfg(feature = "uffd")]
fn under_userfaultfd() {
    if let Err(why) = std::fs::metadata("/proc/sys/vm/unprivileged_userfaultfd") {
        return testkit::skip(&format!("this kernel has no userfaultfd: {why}"));
    }
    is_survived("uffd");
}

#[test]
fn under_whichever_starts() {
    is_survived("auto");
}

#[test]
fn a_bad_option_stays_an_error() {
    isolated(|| {
        for options in ["max_byte=1", "strict", "max_bytes=4X", "monitors=cuda+"] {
            let attempt = || Config::default().with_options(options).inspect_err(|it| show(it));
            let check = |outcome: Result<Config, Error>| {
                assert!(matches!(
                    outcome.unwrap_err().kind(),
                    ErrorKind::BadOption | ErrorKind::System
                ));
            };
            assert!(with_each_allocation_failing(attempt, check) > 0);
        }
    });
}
