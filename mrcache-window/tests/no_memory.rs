//! Each allocation of a job of two ranks fails in turn.

use mrcache::{Access, AcquireOptions, Cache, Config, Registrar, RegistrarError, Request};
use mrcache_window::{Error, ErrorKind, Group, ProcessRead, ThreadGroup, Windows, agree};
use parking_lot::{Condvar, Mutex};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use testkit::{FailingHeap, Pages, isolated, with_each_allocation_failing, with_memory};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

static PINNED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

impl Registrar for Counting {
    type Key = ();

    fn register(&self, _: &Request) -> Result<(), RegistrarError> {
        PINNED.fetch_add(1, SeqCst);
        Ok(())
    }

    fn deregister(&self, (): ()) -> Result<(), RegistrarError> {
        PINNED.fetch_sub(1, SeqCst);
        Ok(())
    }
}

type Script = fn(&dyn Group, &Windows<Counting>, usize) -> Result<(), Error>;

/// What each rank got. std's threads would abort without memory.
fn job(script: Script, pages: &Pages) -> [Result<(), Error>; 2] {
    extern "C" fn run(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the closure below, which outlives the thread.
        unsafe { (*body.cast::<&mut dyn FnMut()>())() };
        null_mut()
    }
    let (groups, addr) = (with_memory(|| ThreadGroup::ranks(2)).unwrap(), pages.addr);
    let rank = |group: &ThreadGroup| {
        let config = Config::default().with_options("monitors=manual,background=off");
        let cache = config.and_then(|config| Cache::new(Counting, config));
        let on_it = |cache| with_memory(|| Windows::new(cache, |()| 7));
        let windows = cache.map_err(Error::from).and_then(on_it);
        script(group, &agree(group, windows)?, addr)
    };
    let (mut second, mut thread) = (Ok(()), 0 as libc::pthread_t);
    let mut body: &mut dyn FnMut() = &mut || second = rank(&groups[1]);
    // SAFETY: the thread is joined before what it borrows is used again.
    let first = unsafe {
        assert_eq!(libc::pthread_create(&mut thread, null_mut(), run, (&raw mut body).cast()), 0);
        let first = rank(&groups[0]);
        libc::pthread_join(thread, null_mut());
        first
    };
    [first, second]
}

/// With memory, the script ends in the `expected` kind of error, or in none.
fn all_ranks_agree_and_keep_nothing(script: Script, expected: Option<ErrorKind>) {
    isolated(|| {
        let pages = Pages::new(1);
        // The first wait in a process makes `parking_lot`'s table, for the threads of the group.
        Condvar::new().wait_for(&mut Mutex::new(()).lock(), Duration::ZERO);
        let kind = |[first, second]: [Result<(), Error>; 2]| {
            assert_eq!(first, second);
            assert_eq!(PINNED.load(SeqCst), 0);
            first.err().map(|error| (error.kind(), error.errno()))
        };
        let check = |outcomes| {
            let found = kind(outcomes);
            let is_shortage = found == Some((ErrorKind::System, Some(libc::ENOMEM)));
            assert!(is_shortage || found.map(|it| it.0) == expected, "{found:?}");
            assert_eq!(kind(job(script, &pages)).map(|it| it.0), expected);
        };
        assert!(with_each_allocation_failing(|| job(script, &pages), check) > 10);
    });
}

const RIGHTS: Access = Access::REMOTE_READ;

#[test]
fn fixed_windows() {
    let script: Script = |group, windows, addr| {
        let (theirs, ours) =
            (windows.create(group, addr, 8, RIGHTS)?, windows.allocate(group, 8, RIGHTS)?);
        assert_eq!(theirs.resolve(1, 4, 4)?.addr(), addr as u64 + 4);
        assert_eq!(ours.resolve(1, 8, 1).unwrap_err().kind(), ErrorKind::OutOfRange);
        assert_eq!(ours.len_of(2).unwrap_err().kind(), ErrorKind::BadArgument);
        theirs.free(group)?;
        ours.free(group)
    };
    all_ranks_agree_and_keep_nothing(script, None);
}

#[test]
fn dynamic_windows() {
    let script: Script = |group, windows, addr| {
        let window = windows.create_dynamic(group, ProcessRead::connect(group)?)?;
        let (peer, exact) = (1 - group.rank(), AcquireOptions::new().uncached());
        let find = |at: usize| window.resolve(peer, at as u64, 8).map(|place| place.addr());
        for at in (addr..).step_by(8).take(5) {
            agree(group, window.attach_with(at, 8, RIGHTS, exact))?;
            assert_eq!(agree(group, find(at))?, at as u64);
        }
        assert_eq!(window.attach(addr + 4, 8, RIGHTS).unwrap_err().kind(), ErrorKind::Overlap);
        // Letting go needs no memory, and an old copy never stands in for a new one.
        (addr..).step_by(8).take(4).for_each(|at| window.detach(at).unwrap());
        agree(group, window.attach(addr + 64, 8, RIGHTS))?;
        assert!(matches!(
            find(addr).unwrap_err().kind(),
            ErrorKind::NotAttached | ErrorKind::System
        ));
        window.free(group).unwrap();
        Ok(())
    };
    all_ranks_agree_and_keep_nothing(script, None);
}

#[test]
fn a_bad_argument_on_one_rank() {
    let script: Script = |group, windows, _| {
        let windows = windows.clone().with_capacity(1 - group.rank());
        windows.create_dynamic(group, ProcessRead::connect(group)?).map(drop)
    };
    all_ranks_agree_and_keep_nothing(script, Some(ErrorKind::BadArgument));
}

#[test]
fn calls_that_do_not_match() {
    let script: Script = |group, windows, _| match group.rank() {
        0 => windows.allocate(group, 8, RIGHTS).map(drop),
        _ => agree(group, Ok(())),
    };
    all_ranks_agree_and_keep_nothing(script, Some(ErrorKind::Mismatch));
}
