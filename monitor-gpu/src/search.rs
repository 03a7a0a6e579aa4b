//! Finding the driver that the program has loaded, whenever it does.
//!
//! Opening a library, which keeps it loaded, and looking up its functions take the dynamic loader's
//! lock. That is done as a cache opens, or else on a thread of ours. A request only reads the
//! loader's list, and if a driver has joined it, waits a bounded time for that thread.
//!
//! Nothing here waits for a lock of its own, so a fork at any moment leaves it usable.

use crate::library::{self, has_prefix};
use crate::loads::{self, Mark};
use crate::{Driver, refusal};
use monitor_core::Refusal;
use mrcache_process::gate::Pass;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{Bell, Library, PerProcess, Published, Thread, generation, is_generation};
use mrcache_process::{
    is_loader_busy, keep_library_loaded, nap, read_file, wait_at_most, with_stack_room,
};
use std::ffi::CStr;
use std::io::Write;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

/// How long a request waits for the thread if that is asleep: the loader may be waiting for a lock
/// of the caller's. If it only lacks a processor, the request waits up to `ROUNDS` times as long.
const PATIENCE: Duration = Duration::from_millis(200);
const ROUNDS: usize = 25;

/// Why it cannot be told yet whether there is a driver.
#[derive(Clone, Copy)]
pub(crate) enum Undecided {
    NoMemory,
    NoThread,
    LoaderIsBusy,
}

impl From<NoMemory> for Undecided {
    fn from(_: NoMemory) -> Self {
        Self::NoMemory
    }
}

impl From<Undecided> for Refusal {
    fn from(why: Undecided) -> Self {
        match why {
            Undecided::NoMemory => NoMemory.into(),
            Undecided::NoThread => Self::new("no thread can be started to open the GPU driver"),
            Undecided::LoaderIsBusy => Self::new(
                "the GPU driver cannot be opened while the dynamic loader is busy; \
                 try again, or load the driver before opening the cache",
            ),
        }
    }
}

/// The search for one vendor's driver. It lives in a `static`, which its thread borrows.
pub struct Search<D> {
    driver: Published<D>,
    /// Why the first library that had the driver's name would not do.
    unfit: Published<Refusal>,
    /// The loader's version before the last search that found nothing.
    searched_at: AtomicU64,
    /// Where its list ended then. Whoever finds this locked does without it.
    searched_to: Mutex<Option<Mark>>,
    /// The generation of the process in which a cache first opened, or 0.
    prepared_in: AtomicU64,
    opener: PerProcess<Opener>,
}

/// The thread that opens the driver, and ends once it has.
#[derive(Default)]
struct Opener {
    is_started: AtomicBool,
    /// The kernel's ID of the thread, once it runs.
    id: AtomicI64,
    bell: Bell,
    /// The numbers of the last search that was asked for, and of the last that has ended.
    asked: AtomicU64,
    answered: AtomicU64,
    lacked_memory: AtomicBool,
    /// The last search for which a request has waited in vain. No other waits until it has ended.
    stuck_at: AtomicU64,
}

impl Opener {
    /// Also `true` if the kernel does not say.
    fn is_asleep(&self) -> bool {
        let (id, mut path, mut text) = (self.id.load(SeqCst), [0; 48], [0; 64]);
        _ = write!(&mut path[..], "/proc/self/task/{id}/stat");
        let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
        id != 0 && read_file(path, &mut text).map_or(true, |stat| stat.contains(") S "))
    }
}

impl<D: Driver> Search<D> {
    /// A search that has not begun.
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self {
            driver: Published::empty(),
            unfit: Published::empty(),
            searched_at: AtomicU64::new(u64::MAX),
            searched_to: Mutex::new(None),
            prepared_in: AtomicU64::new(0),
            opener: PerProcess::new(),
        }
    }

    /// The driver, if it has been found.
    #[inline]
    pub(crate) fn found(&self) -> Option<&D> {
        self.driver.get()
    }

    /// Does what needs the loader's lock, as a cache opens. A forked child's cache opens inside a
    /// request, so there it does nothing.
    pub(crate) fn prepare(&'static self) {
        let first = self.prepared_in.compare_exchange(0, generation(), SeqCst, SeqCst);
        if self.found().is_some() || first.is_err_and(|first| !is_generation(first)) {
            return;
        }
        // Starting a thread takes one of the loader's locks too, so it is best done now.
        if matches!(with_stack_room(|| self.search_here()), Ok(None)) && D::has_device() {
            _ = self.opener();
        }
    }

    /// The driver, if the program has loaded one that will do.
    #[inline]
    pub(crate) fn loaded(&'static self) -> Result<Option<&'static D>, Undecided> {
        match self.found() {
            None if loads::version() != self.searched_at.load(Relaxed) => {
                with_stack_room(|| self.search())
            }
            // Another thread may have found it meanwhile.
            _ => Ok(self.found()),
        }
    }

    /// Why there is none.
    pub(crate) fn absence(&self) -> Refusal {
        match self.unfit.get() {
            Some(why) => refusal!("{why}"),
            None => refusal!("no {} library is loaded, so no memory here is its", D::KIND),
        }
    }

    /// Loads the library if the program has not, in order to say what is missing. Not for a request.
    pub(crate) fn load(&self) -> Result<(), Refusal> {
        if self.found().is_some() || self.search_here()?.is_some() {
            return Ok(());
        }
        if self.unfit.get().is_none() {
            let library = D::SONAMES.load().map_err(|cause| {
                let advice = "install the driver, or add it to LD_LIBRARY_PATH";
                refusal!("no {} library ({cause}): {advice}", D::KIND)
            })?;
            if self.bind(Ok(library)).break_value().transpose()?.is_some() {
                return Ok(());
            }
        }
        Err(self.absence())
    }

    #[cold]
    fn search(&'static self) -> Result<Option<&'static D>, Undecided> {
        // Either no cache has opened, so that this is no request, or there is no other way.
        if !loads::is_lock_free() {
            return Ok(self.search_here()?);
        }
        let stop = |_: &CStr| Break(());
        match self.search_list(stop) {
            Some(Continue(())) => Ok(self.found()),
            Some(Break(())) | None => self.ask_opener(),
        }
    }

    /// Visits the new libraries that have the driver's name, and notes how far it has come unless
    /// `visit` breaks. `None` if the list cannot be read without the lock.
    fn search_list<B>(&self, visit: impl Fn(&CStr) -> ControlFlow<B>) -> Option<ControlFlow<B>> {
        let version = loads::version();
        let since = self.searched_to.try_lock().ok().and_then(|mark| *mark).unwrap_or_default();
        let visit =
            |path: &CStr| if has_prefix(path, D::FILE_PREFIX) { visit(path) } else { Continue(()) };
        Some(loads::visit_since(since, visit).ok()?.map_continue(|end| self.note(version, end)))
    }

    /// Searches under the loader's lock.
    fn search_here(&self) -> Result<Option<&D>, NoMemory> {
        _ = keep_library_loaded();
        let (end, version) = (loads::mark(), loads::version());
        match library::loaded(D::FILE_PREFIX).try_for_each(|library| self.bind(library)) {
            Break(found) => found.map(Some),
            Continue(()) => {
                self.note(version, end);
                Ok(None)
            }
        }
    }

    fn note(&self, version: u64, end: Mark) {
        if let Ok(mut mark) = self.searched_to.try_lock() {
            *mark = Some(end);
        }
        self.searched_at.store(version, Relaxed);
    }

    /// Goes on only if the library will never do.
    fn bind(&self, library: Result<Library, NoMemory>) -> ControlFlow<Result<&D, NoMemory>> {
        match library.map_err(Refusal::from).and_then(D::bind) {
            Ok(driver) => Break(heap::boxed(driver).map(|driver| self.driver.get_or_set(driver))),
            Err(why) if why == NoMemory.into() => Break(Err(NoMemory)),
            Err(why) => match heap::boxed(why) {
                Ok(why) => {
                    self.unfit.get_or_set(why);
                    Continue(())
                }
                Err(NoMemory) => Break(Err(NoMemory)),
            },
        }
    }

    fn ask_opener(&'static self) -> Result<Option<&'static D>, Undecided> {
        let opener = self.opener()?;
        let ticket = opener.asked.fetch_add(1, SeqCst) + 1;
        opener.bell.ring();
        let is_answered = || self.found().is_some() || opener.answered.load(SeqCst) >= ticket;
        let is_stuck = || opener.stuck_at.load(SeqCst) > opener.answered.load(SeqCst);
        let wait = || wait_at_most(PATIENCE, || is_answered() || is_stuck());
        _ = (0..ROUNDS).any(|_| wait() || opener.is_asleep());
        if !is_answered() {
            opener.stuck_at.fetch_max(ticket, SeqCst);
        }
        match (is_answered(), self.found()) {
            (_, Some(driver)) => Ok(Some(driver)),
            (false, _) => Err(Undecided::LoaderIsBusy),
            _ if opener.lacked_memory.load(SeqCst) => Err(Undecided::NoMemory),
            _ => Ok(None),
        }
    }

    fn opener(&'static self) -> Result<&'static Opener, Undecided> {
        let opener = self.opener.get()?;
        if !opener.is_started.swap(true, SeqCst) {
            let body = || self.serve();
            Thread::spawn(c"mrcache-gpu", body).map(Thread::detach).map_err(|error| {
                opener.is_started.store(false, SeqCst);
                if is_loader_busy(&error) { Undecided::LoaderIsBusy } else { Undecided::NoThread }
            })?;
        }
        Ok(opener)
    }

    /// The body of the opener's thread.
    fn serve(&self) {
        let Some(opener) = self.opener.peek() else { return };
        opener.id.store(thread_id(), SeqCst);
        let is_asked = || opener.asked.load(SeqCst) != opener.answered.load(SeqCst);
        while self.found().is_none() {
            opener.bell.sleep_unless(is_asked, None);
            if !is_asked() {
                continue;
            }
            let mut pause = Duration::from_micros(20);
            while loads::is_changing() {
                nap(pause);
                pause = Duration::from_secs(1).min(pause + pause / 8);
            }
            let ticket = opener.asked.load(SeqCst);
            // `dl_iterate_phdr` comes last, since a caller's callback or a fork may hold it up.
            let open = |path: &CStr| {
                // A request is waiting, and a fork's handler may be waiting for its caller.
                let _pass = Pass::unless_forking();
                self.bind(Library::loaded_at_once(path).ok_or(NoMemory))
            };
            let lacked_memory = match self.search_list(open) {
                Some(outcome) => matches!(outcome, Break(Err(NoMemory))),
                None => self.search_here().is_err(),
            };
            opener.lacked_memory.store(lacked_memory, SeqCst);
            opener.answered.store(ticket, SeqCst);
        }
    }
}

#[expect(unsafe_code)]
fn thread_id() -> i64 {
    // SAFETY: no preconditions. glibc 2.17 has no function for the call.
    unsafe { libc::syscall(libc::SYS_gettid) }
}
