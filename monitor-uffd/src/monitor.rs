//! Starting, watching and stopping.

use crate::crowding::Crowding;
use crate::descriptor::Descriptor;
use crate::mappings::Mappings;
use crate::reader::Launch;
use crate::settle::{self, Quiescence};
use crate::{discards, sys, unwatch};
use monitor_core::support::on_munmap;
use monitor_core::{
    AddrRange, BlindSpot, Event, Monitor, Refusal, Role, Unheard, Unwatchable, notify, page_size,
};
use mrcache_process::gate::{self, ForkStage};
use mrcache_process::{
    PerProcess, Published, heap, is_loader_busy, keep_library_loaded, kernel_version, lock,
    mprotect_moves_pinned_pages, nap, with_stack_room,
};
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

const STOPPED: Unwatchable = Unwatchable::stopped(
    "the userfaultfd descriptor was closed by the program, or its use is now denied",
);
const HMM: Unwatchable = Unwatchable::new(
    "userfaultfd would make CUDA kernels fault on this memory (HMM); if the program uses no GPU, set CUDA_VISIBLE_DEVICES=-1",
);
const NOT_STARTED: Unwatchable = Unwatchable::new("uffd has not been started in this process");
const LOADER_IS_BUSY: Unwatchable =
    Unwatchable::new("the thread of userfaultfd cannot start while the dynamic loader is busy");
const RACY_KERNEL: Unwatchable = Unwatchable::new(
    "before Linux 5.15 userfaultfd can miss the reuse of an address: run memhooks too, without `strict`",
);
const MPROTECT: BlindSpot = BlindSpot::new(
    Unheard::Anything,
    "before Linux 5.19 pages can change after `mprotect`, which userfaultfd does not report",
);

pub(crate) struct Uffd;

#[derive(Default)]
struct Process {
    starting: Mutex<()>,
    launch: Launch,
    running: OnceLock<Running>,
    is_postponed: AtomicBool,
    misses_mprotect: AtomicBool,
}

struct Running {
    userfaultfd: Descriptor,
    mappings: Mappings,
    crowding: Crowding,
    quiescence: Quiescence,
    /// Before Linux 5.15 the kernel kept a flag, which the first of two changes to finish cleared.
    counts_changes: bool,
    stopped: AtomicBool,
}

static PROCESS: PerProcess<Process> = PerProcess::new();
/// The latest to start, here or in an ancestor, until its descriptors are closed.
static LATEST: Published<&Running> = Published::empty();

fn running() -> Option<&'static Running> {
    PROCESS.peek()?.running.get()
}

/// `None` if the reader cannot start just now, because the dynamic loader is busy.
fn start() -> Result<Option<&'static Running>, Refusal> {
    keep_library_loaded()?;
    gate::on_fork(close_in_child)
        .map_err(|error| refusal("forks cannot be noticed", &error, ""))?;
    let process = PROCESS.get()?;
    let _starting = lock(&process.starting);
    if let Some(running) = process.running.get() {
        running.check().map_err(|stopped| Refusal::new(stopped.reason()))?;
        return Ok(Some(running));
    }
    close_inherited(); // The fork may have skipped the handlers.
    let room = heap::room()?;
    let started = Running::start(&process.launch)?;
    process.misses_mprotect.store(mprotect_moves_pinned_pages(), Release);
    let Some(started) = started else {
        process.is_postponed.store(true, Release);
        return Ok(None);
    };
    let started = process.running.get_or_init(|| started);
    LATEST.replace(Some(Box::write(room, started)));
    let unwatch = |range| {
        running().inspect(|running| unwatch::before_munmap(&running.userfaultfd, range));
    };
    // SAFETY: it only loads atomics and makes system calls that do not wait, and it keeps `errno`.
    unsafe { on_munmap(unwatch) };
    Ok(Some(started))
}

/// Makes up for a start that a request has had to postpone.
#[cold]
fn start_late() -> Result<&'static Running, Unwatchable> {
    PROCESS.peek().filter(|process| process.is_postponed.load(Acquire)).ok_or(NOT_STARTED)?;
    with_stack_room(start).map_err(|_| NOT_STARTED)?.ok_or(LOADER_IS_BUSY)
}

impl Monitor for Uffd {
    fn name(&self) -> &'static str {
        "uffd"
    }

    fn rank(&self) -> Option<u32> {
        Some(300)
    }

    fn sees_every_call(&self) -> bool {
        true
    }

    fn holds_hits(&self) -> bool {
        true
    }

    fn start(&self) -> Result<(), Refusal> {
        while start()?.is_none() {
            nap(Duration::from_millis(1)); // A request may be waiting for its own try.
        }
        Ok(())
    }

    fn start_in_request(&self) -> Result<(), Refusal> {
        start().map(drop)
    }

    fn watch(&self, range: AddrRange, role: Role) -> Result<(), Unwatchable> {
        running().map_or_else(start_late, Ok)?.watch(range.to_pages(), role)
    }

    fn blind_spot(&self) -> Option<BlindSpot> {
        PROCESS.peek()?.misses_mprotect.load(Acquire).then_some(MPROTECT)
    }

    fn still_watches(&self, pages: AddrRange) -> bool {
        running().is_some_and(|running| running.is_registered(pages.to_pages()))
    }

    fn is_discarding(&self, pages: AddrRange) -> bool {
        let is_pending = |fd| sys::is_change_pending(fd).unwrap_or(true);
        running()
            .is_some_and(|it| discards::is_under_way(pages, || is_pending(it.userfaultfd.raw())))
    }

    fn is_deferred(&self) -> bool {
        true
    }

    fn settle(&self, role: Role) -> bool {
        (role == Role::Backup || running().is_some_and(Running::settle_with_kernel))
            && settle::with_reader()
    }
}

impl Running {
    fn start(launch: &'static Launch) -> Result<Option<Self>, Refusal> {
        let userfaultfd = sys::userfaultfd().and_then(Descriptor::new).map_err(|error| {
            let advice = match error.raw_os_error() {
                Some(libc::EPERM | libc::EACCES) => {
                    "allow the call in the seccomp profile or security policy; before Linux 5.11, \
                     also set vm.unprivileged_userfaultfd=1"
                }
                Some(libc::ENOSYS) => {
                    "allow the call in the seccomp profile, or use a kernel with CONFIG_USERFAULTFD"
                }
                Some(libc::EMFILE) => "raise `ulimit -n`",
                _ => "",
            };
            refusal("the userfaultfd system call failed", &error, advice)
        })?;
        let fd = userfaultfd.raw();
        sys::enable_events(fd).and_then(|()| sys::try_write_protect_mode(fd)).map_err(|error| {
            let advice = "it needs Linux 5.7 on x86-64 or 6.10 on aarch64, and leave to call ioctl";
            refusal("userfaultfd's write-protect mode does not work", &error, advice)
        })?;
        let mappings = Mappings::open().map_err(|error| {
            refusal("the list of mappings does not open", &error, "mount /proc")
        })?;
        let reader = launch.start_reader(fd);
        if reader.as_ref().is_err_and(is_loader_busy) {
            return Ok(None);
        }
        reader.map_err(|error| {
            let advice = "it needs a thread, and the calls close_range (Linux 5.9), ppoll and read";
            refusal("the reader of userfaultfd events does not start", &error, advice)
        })?;
        Ok(Some(Self {
            userfaultfd,
            mappings,
            crowding: Crowding::default(),
            quiescence: Quiescence::new(),
            counts_changes: kernel_version() >= Some((5, 15)),
            stopped: false.into(),
        }))
    }

    fn watch(&self, pages: AddrRange, role: Role) -> Result<(), Unwatchable> {
        self.check()?;
        if role != Role::Backup && !self.counts_changes {
            return Err(RACY_KERNEL);
        }
        if pages.is_empty() {
            return Ok(());
        }
        if mrcache_process::may_use_hmm() {
            return Err(HMM);
        }
        self.crowding.admit()?;
        self.quiescence.give_way();
        // Else the event of the caller's own last unmap here could retire the entry to come.
        settle::with_reader();
        let mut extent = self.mappings.around(pages, role)?;
        self.watch_neighbours(extent);
        let mut retries = 0..3;
        while let Err(error) = sys::register(self.userfaultfd.raw(), extent) {
            // Another thread may have put something unwatchable in the rest of the extent.
            let tried = std::mem::replace(&mut extent, self.mappings.around(pages, role)?);
            if extent == tried || retries.next().is_none() {
                return Err(Unwatchable::new(match error.raw_os_error() {
                    Some(libc::EBUSY) => "another userfaultfd owns the mapping",
                    Some(libc::EINVAL) => "this kernel's userfaultfd cannot watch such a mapping",
                    Some(libc::EPERM) => "userfaultfd may not watch a read-only shared mapping",
                    _ => "the kernel failed to register the mapping with userfaultfd",
                }));
            }
        }
        unwatch::expect_at(pages.start());
        unwatch::expect_at(extent.start());
        Ok(())
    }

    /// The kernel merges no watched mapping with an unwatched one, and `mremap` fails across two.
    /// So the parts of what may be one `mmap`, which differ only in protection, are watched together.
    fn watch_neighbours(&self, extent: AddrRange) {
        let (fd, first_page) =
            (self.userfaultfd.raw(), AddrRange::saturating(extent.start(), page_size()));
        if sys::is_in_one_registered_mapping(fd, first_page) != Some(true) {
            let whole = self.mappings.with_neighbours(extent);
            if whole != extent {
                _ = sys::register(fd, whole); // Another userfaultfd may own a neighbour.
            }
        }
    }

    /// `SHM_REMAP` and `remap_file_pages` send no event, but what they map is not registered.
    /// The kernel answers for one mapping at a time, so a range that has several is halved.
    fn is_registered(&self, pages: AddrRange) -> bool {
        let ask = || sys::is_in_one_registered_mapping(self.userfaultfd.raw(), pages);
        let mut retries = (0..3).map_while(|_| self.settle_with_kernel().then(ask));
        match ask().or_else(|| retries.find_map(|answer| answer)) {
            Some(false) if pages.len() > page_size() => {
                let half = (pages.len() / 2).next_multiple_of(page_size());
                self.is_registered(AddrRange::saturating(pages.start(), half))
                    && self.is_registered(AddrRange::saturating(
                        pages.start() + half,
                        pages.len() - half,
                    ))
            }
            answer => answer == Some(true),
        }
    }

    fn settle_with_kernel(&self) -> bool {
        self.counts_changes
            && !self.stopped.load(Acquire)
            && self
                .quiescence
                .wait(self.userfaultfd.raw())
                .inspect_err(|_| self.stop())
                .unwrap_or(false)
    }

    /// Fails once the descriptor is lost: a watch through its successor would report to nobody.
    fn check(&self) -> Result<(), Unwatchable> {
        if self.stopped.load(Acquire) {
            return Err(STOPPED);
        }
        if !self.userfaultfd.is_ours() {
            self.stop();
            return Err(STOPPED);
        }
        Ok(())
    }

    /// The reader goes on, since the watches that exist would block their unmappers otherwise.
    #[cold]
    fn stop(&self) {
        notify(Event::ANYTHING);
        if !self.stopped.swap(true, AcqRel) {
            mrcache_log::warn!("the uffd monitor has stopped: {STOPPED}");
        }
    }
}

fn refusal(what: &str, error: &io::Error, advice: &str) -> Refusal {
    let separator = if advice.is_empty() { "" } else { "; " };
    Refusal::new(heap::text(format_args!("{what}: {}{separator}{advice}", heap::shown(error))))
}

fn close_in_child(stage: ForkStage) {
    if stage == ForkStage::InChild {
        close_inherited();
    }
}

/// In a child the descriptors still act on the parent's memory.
fn close_inherited() {
    if let Some(inherited) = LATEST.replace(None) {
        inherited.userfaultfd.close();
        inherited.mappings.close();
    }
}
