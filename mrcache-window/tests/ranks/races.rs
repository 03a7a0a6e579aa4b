//! Lookups while their target is busy, stopped, or the caller itself.

use crate::probe::Probe;
use crate::rank::{RIGHTS, Rank, refusal};
use mrcache::AcquireOptions;
use mrcache_window::{DynamicWindow, Error, ErrorKind, ProcessRead, Remote, RemoteRead};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;
use testkit::{Pages, eventually, page_size};

type Job = Box<dyn FnOnce() -> Result<(), Error> + Send>;

/// A transport that runs other work in the middle of a read.
struct Progressing(Arc<ProcessRead>, Mutex<Option<Job>>);

impl RemoteRead for Progressing {
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        let job = self.1.lock().unwrap().take();
        job.map_or(Ok(()), |job| job())?;
        self.0.read(rank, from, into)
    }
}

pub fn lookup_locks_itself_out(rank: &Rank) {
    let reader = Arc::new(Progressing(Arc::clone(&rank.reader), Mutex::default()));
    let window = Arc::new(rank.windows.create_dynamic(&rank.group, Arc::clone(&reader)).unwrap());
    let (pages, me) = (Pages::new(1), rank.me);
    let (mine, theirs) = (pages.addr, rank.share(pages.addr as u64)[rank.next]);

    // The rank's copy of its own table is stale, so a lookup on itself must refresh it.
    refusal(window.resolve(me, mine as u64, 8), ErrorKind::NotAttached, "not attached");
    window.attach(mine, 8, RIGHTS).unwrap();
    window.resolve(me, mine as u64, 8).unwrap();
    rank.barrier();

    // In the middle of one lookup come an attach, a second lookup, a detach, and then a failure.
    let inner = Arc::clone(&window);
    *reader.1.lock().unwrap() = Some(Box::new(move || {
        inner.attach(mine + 8, 8, RIGHTS).unwrap();
        inner.resolve(me, mine as u64 + 8, 8).unwrap();
        inner.detach(mine + 8).unwrap();
        Err(std::io::Error::other("the link is down").into())
    }));
    refusal(window.resolve(rank.next, theirs, 8), ErrorKind::Read, "the link is down");
    window.resolve(rank.next, theirs, 8).unwrap();
    rank.barrier();

    // Rank 0 looks up its peer while its own attach is stopped with the lock held.
    while_rank_0_is_stopped(rank, &rank.windows, |window, places| {
        window.resolve(1, places[1], 8).unwrap();
    });
}

pub fn a_target_stopped_in_mid_update_gives_its_readers_an_error(rank: &Rank) {
    let impatient = rank.windows.clone().with_timeout(Duration::from_millis(50));
    while_rank_0_is_stopped(rank, &impatient, |window, places| {
        let error = refusal(window.resolve(0, places[0], 8), ErrorKind::Busy, "mid-update");
        assert_eq!(error.rank(), Some(0));
    });
}

static IS_STOPPED: AtomicBool = AtomicBool::new(false);

extern "C" fn stop(_signal: libc::c_int) {
    IS_STOPPED.store(true, SeqCst);
    while IS_STOPPED.load(SeqCst) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Makes the page of rank 0's next slot read-only. Its attach then faults between the header and
/// the slot, and waits in the signal handler until `body` has run on every rank.
fn while_rank_0_is_stopped(
    rank: &Rank,
    windows: &mrcache_window::Windows<Probe>,
    body: impl FnOnce(&DynamicWindow<Probe>, &[u64]),
) {
    let window = windows.create_dynamic(&rank.group, Arc::clone(&rank.reader)).unwrap();
    let (second_page, pages) = (rank.probe().newest().start() + page_size(), Pages::new(1));
    let (places, count) = (rank.share(pages.addr as u64), page_size().div_ceil(40));
    (0..count).for_each(|index| window.attach(pages.addr + index * 8, 8, RIGHTS).unwrap());
    // SAFETY: the page is the table's, which stays readable.
    let protect = |rights| assert_eq!(unsafe { libc::mprotect(second_page as _, 1, rights) }, 0);
    thread::scope(|scope| {
        let previous = (rank.me == 0).then(|| {
            // SAFETY: the handler only uses an atomic and sleeps.
            let previous = unsafe { libc::signal(libc::SIGSEGV, stop as *const () as usize) };
            protect(libc::PROT_READ);
            scope.spawn(|| window.attach(pages.addr + count * 8, 8, RIGHTS).unwrap());
            eventually("the attach stops", || IS_STOPPED.load(SeqCst));
            previous
        });
        rank.barrier();
        body(&window, &places);
        rank.barrier();
        if let Some(previous) = previous {
            protect(libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: a fault is fatal again, as it was.
            unsafe { libc::signal(libc::SIGSEGV, previous) };
            IS_STOPPED.store(false, SeqCst);
        }
    });
    rank.barrier();
    window.resolve(0, places[0] + count as u64 * 8, 8).unwrap();
    window.free(&rank.group).unwrap();
}

const STEPS: u64 = 100_000;
/// Step `n` attaches region `n`, and detaches region `n - LIFETIME`.
const LIFETIME: u64 = 7;
const PLACES: u64 = 15;

/// Regions at one place differ in both ends, and all hold its byte 64.
fn offset_and_len(region: u64) -> (u64, u64) {
    (region % PLACES * 256 + region % 61, 72 + region % 97)
}

/// Rank 0 gives region `n` the key `n`, and shows how many steps it has finished. So a reader can
/// tell exactly which answers were true at some moment of its lookup.
pub fn readers_race_100_000_attaches_and_detaches(rank: &Rank) {
    let patient = rank.windows.clone().with_timeout(Duration::from_secs(60));
    let window = patient.create_dynamic(&rank.group, Arc::clone(&rank.reader)).unwrap();
    let (pages, progress) = (Pages::new(1), AtomicU64::new(0));
    let lasting = PLACES * 256;
    window.attach(pages.addr + lasting as usize, 8, RIGHTS).unwrap();
    let (base, progress_of) = (rank.share(pages.addr as u64)[0], rank.watch(&progress));
    let first_key = rank.share(rank.probe().next_key.load(SeqCst))[0];
    if rank.me == 0 {
        let mut seen = vec![0; rank.size];
        for step in 0..STEPS + LIFETIME {
            if step < STEPS {
                let ((offset, len), exact) =
                    (offset_and_len(step), AcquireOptions::new().uncached());
                window.attach_with((base + offset) as usize, len as usize, RIGHTS, exact).unwrap();
            }
            if let Some(old) = step.checked_sub(LIFETIME) {
                window.detach((base + offset_and_len(old).0) as usize).unwrap();
            }
            progress.store(step + 1, SeqCst);
            // However the ranks are scheduled, every reader finds regions all along the way.
            for peer in (1..rank.size).filter(|_| step % 2000 == 1000) {
                eventually("a reader finds a region", || progress_of(peer) > seen[peer]);
                seen[peer] = progress_of(peer);
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(rank.me as u64);
    while let before @ ..STEPS = progress_of(0) {
        let place = rng.u64(..PLACES);
        let (addr, len) = (base + place * 256 + 64, rng.u64(1..120));
        let (result, after) = (window.resolve(0, addr, len), progress_of(0));
        let covers = |region: u64| {
            let (offset, size) = offset_and_len(region);
            region % PLACES == place && addr + len <= base + offset + size
        };
        match result {
            Ok(remote) => {
                let region = remote.key() - first_key;
                assert!(covers(region) && remote.addr() == addr, "the key is another region's");
                assert!(region <= after, "region {region} had not been attached");
                assert!(region + LIFETIME >= before, "region {region} had been detached");
                progress.fetch_add(1, SeqCst);
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::NotAttached | ErrorKind::OutOfRange));
                let mut throughout = (after + 1).saturating_sub(LIFETIME)..before;
                assert!(!throughout.any(covers), "{error}, but it was");
            }
        }
        assert_eq!(window.resolve(0, base + lasting, 8).unwrap().key(), first_key - 1);
        if rng.u8(..16) == 0 {
            thread::sleep(Duration::from_micros(50));
        }
    }
    window.free(&rank.group).unwrap();
}
