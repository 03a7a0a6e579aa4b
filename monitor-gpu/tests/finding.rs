//! Finding a driver that comes late, among other libraries that come and go.

use monitor_core::{AddrRange, Allocation, DeviceMonitor, DmaBuf, MemoryKind, Monitor};
use monitor_core::{Refusal, Unwatchable};
use monitor_gpu::{Driver, GpuMonitor, Search, Sonames, State};
use mrcache_process::Library;
use std::ffi::{c_int, c_void};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

/// A driver that runs as soon as it is loaded, and owns nothing.
struct Late;

impl Driver for Late {
    const NAME: &'static str = "late";
    const KIND: MemoryKind = MemoryKind::Cuda;
    const FILE_PREFIX: &'static str = "liblate";
    // SAFETY: the tests build the library, with no constructor.
    const SONAMES: Sonames = unsafe { Sonames::new(&[c"liblate.so.1"]) };
    const DEVICE_FILES: &'static [&'static str] = &["/dev/late"];

    fn bind(library: Library) -> Result<Self, Refusal> {
        // SAFETY: the function is never called.
        unsafe { monitor_gpu::required::<extern "C" fn()>(library, c"entry") }.map(|_| Self)
    }
    fn state(&self) -> State {
        State::Running
    }
    fn classify(&self, _: usize) -> Result<Option<Allocation>, Refusal> {
        Ok(None)
    }
    fn buffer_id(&self, _: usize) -> Option<u64> {
        None
    }
    fn mapping(&self, _: usize) -> Option<(AddrRange, u64)> {
        None
    }
    fn order_copies(&self, _: &Allocation) -> Result<(), Refusal> {
        Ok(())
    }
    fn vouch(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Err(Unwatchable::new("it owns nothing"))
    }
    fn export(&self, _: &Allocation, _: AddrRange) -> Result<DmaBuf, Refusal> {
        Err(Refusal::new("it owns nothing"))
    }
}

static MONITOR: GpuMonitor<Late> = GpuMonitor::new(&SEARCH);
static SEARCH: Search<Late> = Search::new();

fn compile(file: &str, code: &str) -> PathBuf {
    let test = std::thread::current().name().unwrap().to_owned();
    let path = testkit::scratch_dir(&format!("gpu-finding/{test}")).join(file);
    let source = path.with_extension("c");
    std::fs::write(&source, code).unwrap();
    testkit::run(testkit::cc().args(["-shared", "-fPIC", "-o"]).args([&path, &source]));
    path
}

/// Builds a library with one function.
fn build(file: &str, function: &str) -> PathBuf {
    compile(file, &format!("void {function}(void) {{}}\n"))
}

fn load(path: PathBuf) -> libloading::Library {
    // SAFETY: the libraries are the tests' own.
    unsafe { libloading::Library::new(path) }.unwrap()
}

#[test]
fn a_driver_is_noticed_even_when_it_takes_the_place_of_other_libraries() {
    testkit::isolated(|| {
        let others = ["libone.so", "libtwo.so"].map(|file| load(build(file, "entry")));
        assert!(!MONITOR.is_in_use());
        let refusal = MONITOR.start().unwrap_err().to_string();
        assert!(refusal.starts_with("no CUDA library (liblate.so.1 was not found)"), "{refusal}");

        let [one, _two] = others;
        drop(one);
        let driver = load(build("liblate-1.so", "entry"));
        assert!(MONITOR.is_in_use());
        drop(driver);
        assert_eq!(
            monitor_gpu::loaded("liblate").count(),
            1,
            "its functions are kept, so it stays"
        );
    });
}

#[test]
fn a_library_that_lacks_a_function_is_named_and_passed_over() {
    testkit::isolated(|| {
        let _old = load(build("liblate-old.so", "other"));
        assert!(!MONITOR.is_in_use());
        let refusal = MONITOR.classify(1).unwrap_err().to_string();
        assert!(refusal.contains("liblate-old.so has no `entry`"), "{refusal}");

        let _new = load(build("liblate-new.so", "entry"));
        assert!(MONITOR.is_in_use());
    });
}

/// Runs `body` while another thread is inside a callback of `dl_iterate_phdr`.
fn while_listing(body: impl FnOnce()) {
    type Channels = (Sender<()>, Receiver<()>);
    unsafe extern "C" fn hold(_: *mut libc::dl_phdr_info, _: usize, arg: *mut c_void) -> c_int {
        // SAFETY: the thread below passes its channels.
        let (locked, release) = unsafe { &*arg.cast::<Channels>() };
        locked.send(()).and(Ok(release.recv())).is_ok().into()
    }
    let ((locked, is_locked), (release, is_released)) = (channel(), channel());
    let holder = std::thread::spawn(move || {
        let mut channels: Channels = (locked, is_released);
        // SAFETY: the callback matches its argument.
        unsafe { libc::dl_iterate_phdr(Some(hold), (&raw mut channels).cast()) }
    });
    is_locked.recv().unwrap();
    body();
    release.send(()).unwrap();
    holder.join().unwrap();
}

/// Runs `body` while another thread is inside `dlopen`, in a library's constructor.
fn while_loading(body: impl FnOnce()) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let fd = theirs.as_raw_fd();
    let source = format!(
        "#include <unistd.h>\n__attribute__((constructor)) static void wait(void) {{\n\
         char byte = 0; if (write({fd}, &byte, 1) != read({fd}, &byte, 1)) _exit(1); }}\n"
    );
    let library = compile("libwaiting.so", &source);
    let loader = std::thread::spawn(move || load(library));
    ours.read_exact(&mut [0]).unwrap();
    body();
    ours.write_all(&[0]).unwrap();
    loader.join().unwrap();
}

#[test]
#[cfg(target_env = "gnu")]
fn a_request_needs_no_lock_of_the_loaders_to_see_that_there_is_no_driver() {
    testkit::isolated(|| {
        MONITOR.prepare();
        for (hold, file) in [(true, "libone.so"), (false, "libtwo.so")] {
            let _new = load(build(file, "entry"));
            let ask = || {
                testkit::in_fork(|| {
                    MONITOR.prepare();
                    assert!(!MONITOR.is_in_use());
                });
                assert!(!MONITOR.is_in_use());
            };
            if hold { while_listing(ask) } else { while_loading(ask) }
        }
    });
}

#[test]
#[cfg(target_env = "gnu")]
fn a_late_driver_is_opened_while_another_thread_lists_the_libraries() {
    testkit::isolated(|| {
        MONITOR.prepare();
        let _driver = load(build("liblate-1.so", "entry"));
        let is_open = || assert_eq!(MONITOR.classify(1), Ok(None));
        while_listing(|| {
            testkit::in_fork(is_open);
            is_open();
        });
    });
}

#[test]
#[cfg(target_env = "gnu")]
fn a_driver_that_cannot_be_opened_yet_is_not_taken_for_absent() {
    testkit::isolated(|| {
        MONITOR.prepare();
        let _driver = load(build("liblate-1.so", "entry"));
        while_loading(|| {
            assert!(MONITOR.is_in_use());
            let refusal = MONITOR.classify(1).unwrap_err().to_string();
            assert!(refusal.contains("the dynamic loader is busy"), "{refusal}");
        });
        testkit::eventually("it is open", || MONITOR.classify(1) == Ok(None));
    });
}

#[test]
#[cfg(target_env = "gnu")]
fn a_late_driver_is_opened_while_a_fork_waits_for_the_caller() {
    static GATE: Barrier = Barrier::new(2);
    extern "C" fn before_fork() {
        GATE.wait();
        GATE.wait();
    }
    testkit::isolated(|| {
        let driver = build("liblate-1.so", "entry");
        // SAFETY: the handler is the program's own. It is older than ours, and so runs after them.
        unsafe { libc::pthread_atfork(Some(before_fork), None, None) };
        MONITOR.prepare();
        let _driver = load(driver);
        let forker = std::thread::spawn(|| testkit::in_fork(|| {}));
        GATE.wait();
        assert_eq!(MONITOR.classify(1), Ok(None));
        GATE.wait();
        forker.join().unwrap();
    });
}

#[test]
fn a_driver_is_found_where_the_kernel_copies_no_memory() {
    testkit::isolated(|| {
        MONITOR.prepare();
        testkit::deny(libc::SYS_process_vm_readv, libc::EPERM);
        let _other = load(build("libone.so", "entry"));
        testkit::eventually("there is no driver", || !MONITOR.is_in_use());
        let _driver = load(build("liblate-1.so", "entry"));
        assert!(MONITOR.is_in_use());
        testkit::eventually("it is open", || MONITOR.classify(1) == Ok(None));
    });
}

#[test]
fn a_driver_is_found_among_libraries_that_come_and_go() {
    testkit::isolated(|| {
        let [one, two, driver] =
            ["libone.so", "libtwo.so", "liblate-1.so"].map(|it| build(it, "entry"));
        MONITOR.prepare();
        for round in 0..40 {
            testkit::in_fork(|| {
                let is_done = AtomicBool::new(false);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        while !is_done.load(Relaxed) {
                            drop([load(one.clone()), load(two.clone())]);
                        }
                    });
                    (0..round * 10).for_each(|_| _ = MONITOR.is_in_use());
                    let _driver = load(driver.clone());
                    let is_seen = MONITOR.is_in_use();
                    is_done.store(true, Relaxed);
                    assert!(is_seen);
                });
            });
        }
    });
}

/// Runs `body` while C's allocator has nothing to give.
fn with_malloc_exhausted<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: each block is at least a word, which links it to the one before until it is freed.
    unsafe {
        let mut limit: libc::rlimit = std::mem::zeroed();
        libc::getrlimit(libc::RLIMIT_DATA, &mut limit);
        assert_eq!(libc::setrlimit(libc::RLIMIT_DATA, &libc::rlimit { rlim_cur: 1, ..limit }), 0);
        let mut last = std::ptr::null_mut::<c_void>();
        for size in (8..2048).step_by(8).rev() {
            while let Some(block) =
                std::hint::black_box(libc::malloc(size)).cast::<*mut c_void>().as_mut()
            {
                *block = std::mem::replace(&mut last, std::ptr::from_mut(block).cast());
            }
        }
        let result = body();
        libc::setrlimit(libc::RLIMIT_DATA, &limit);
        while !last.is_null() {
            let before = *last.cast();
            libc::free(std::mem::replace(&mut last, before));
        }
        result
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_driver_that_the_loader_has_no_memory_to_open_is_not_taken_for_absent() {
    testkit::isolated(|| {
        // glibc allocates when it first opens what has only been another library's dependency.
        let driver = build("liblate-needed.so", "entry");
        let program = driver.with_file_name("libprogram.so");
        let flags = ["-shared", "-Wl,--no-as-needed", "-o"];
        testkit::run(testkit::cc().args(flags).args([&program, &driver]));
        let _program = load(program);
        let (is_in_use, answer) =
            with_malloc_exhausted(|| (MONITOR.is_in_use(), MONITOR.classify(1)));
        assert!(is_in_use && answer.unwrap_err().to_string().contains("out of memory"));
        assert!(MONITOR.is_in_use() && MONITOR.classify(1) == Ok(None));
    });
}
