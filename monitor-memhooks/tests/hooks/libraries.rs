//! Shared libraries: a second copy of the hooks, the loader's own calls, and a second libc.

use crate::recorder::{assert_discard_is_heard, events_of};
use crate::{hooked, miss, range_of};
use libc::c_void;
use monitor_core::{AddrRange, Event};
use monitor_memhooks::MONITOR;
use mrcache_process::{Thread, is_loader_busy};
use std::ffi::{CStr, CString};
use std::sync::Barrier;
use testkit::{Pages, isolated};

type Change = extern "C" fn(usize, usize);

struct Library(*mut c_void);

impl Library {
    fn new(handle: *mut c_void) -> Self {
        assert!(!handle.is_null(), "{:?}", unsafe { CStr::from_ptr(libc::dlerror()) });
        Self(handle)
    }

    /// `cargo test` builds it, unless it is told to build single targets.
    fn plugin() -> Self {
        let program = std::env::current_exe().unwrap();
        let path = program.ancestors().nth(2).unwrap().join("examples/libmemhooks_plugin.so");
        let path = CString::new(path.into_os_string().into_encoded_bytes()).unwrap();
        Self::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) })
    }

    fn symbol(&self, name: &CStr) -> usize {
        let addr = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        assert!(!addr.is_null(), "{name:?}");
        addr as usize
    }

    /// Asserts that the plugin's copy hears a discard exactly once.
    fn assert_hears(&self) {
        extern "C" fn discard(addr: usize, len: usize) {
            unsafe { libc::madvise(addr as _, len, libc::MADV_DONTNEED) };
        }
        let count: extern "C" fn(usize, usize, Change) -> usize =
            unsafe { std::mem::transmute(self.symbol(c"count_events")) };
        let pages = Pages::new(2);
        assert_eq!(count(pages.addr, pages.len, discard), 1);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        assert_eq!(unsafe { libc::dlclose(self.0) }, 0);
    }
}

/// Each glibc lays out the loader's locks in its own way, so this runs on every platform.
#[test]
fn starting_a_thread_does_not_wait_for_a_load_that_waits_for_a_callback() {
    static WILL_LOAD: Barrier = Barrier::new(2);
    static STEP: Barrier = Barrier::new(2);
    unsafe extern "C" fn stay(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> libc::c_int {
        STEP.wait();
        STEP.wait();
        1
    }
    let start = || Thread::spawn(c"test", || ()).map(Thread::join);
    hooked(|| {
        let loader = std::thread::spawn(|| {
            WILL_LOAD.wait();
            WILL_LOAD.wait();
            drop(Library::plugin());
        });
        WILL_LOAD.wait();
        let lister = std::thread::spawn(|| unsafe {
            libc::dl_iterate_phdr(Some(stay), std::ptr::null_mut())
        });
        STEP.wait();
        WILL_LOAD.wait();
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
        testkit::eventually("the plugin is mapped", || maps().contains("libmemhooks_plugin"));
        assert!(start().err().is_none_or(|error| is_loader_busy(&error)));
        STEP.wait();
        lister.join().unwrap();
        loader.join().unwrap();
        start().unwrap();
    });
}

/// With a second for each start, the watchdog would end this.
#[test]
fn only_the_first_start_of_a_thread_waits_long_for_a_slow_load() {
    let start = || Thread::spawn(c"test", || ()).map(Thread::join);
    hooked(|| {
        testkit::beside_a_slow_load(|| {
            (0..200).for_each(|_| assert!(start().err().is_none_or(|it| is_loader_busy(&it))));
        });
        start().unwrap();
    });
}

/// Without `MREMAP_FIXED` the last argument is whatever its register happens to hold.
#[test]
fn an_unused_argument_that_points_into_patched_code_is_no_loss() {
    hooked(|| {
        let (page, code) = (Pages::new(1), libc::munmap as *const ());
        let remap = || unsafe {
            libc::syscall(libc::SYS_mremap, page.addr, page.len, page.len, 0_usize, code)
        };
        assert_eq!(events_of(|| assert_eq!(remap() as usize, page.addr)), []);
    });
}

#[test]
fn hook_into_nowhere() {
    isolated(|| {
        for _ in 0..3 {
            // A thread's destructors would keep the library loaded, and hide the fault.
            std::thread::spawn(|| Library::plugin().assert_hears()).join().unwrap();
            drop(Pages::new(1));
            drop(std::hint::black_box(vec![0_u8; 64 << 20]));
        }
    });
}

#[test]
fn a_later_copy_chains() {
    hooked(|| {
        let plugin = Library::plugin();
        plugin.assert_hears();
        assert_discard_is_heard();
        miss().unwrap();
        assert_discard_is_heard();
        plugin.assert_hears();
        // Neither copy goes on patching in front of the other.
        assert_eq!(events_of(|| miss().unwrap()), []);
    });
}

#[test]
fn two_copies_that_start_together_both_hear() {
    isolated(|| {
        let plugin = Library::plugin();
        let starting = std::thread::spawn(|| MONITOR.start().unwrap());
        plugin.assert_hears();
        starting.join().unwrap();
        assert_discard_is_heard();
        plugin.assert_hears();
    });
}

#[test]
fn the_loader_is_heard_unmapping_a_library() {
    hooked(|| {
        let library = Library::plugin();
        let code = AddrRange::saturating(library.symbol(c"count_events"), 1);
        let events = events_of(|| drop(library));
        assert_eq!(events.iter().filter(|event| event.range().contains(code)).count(), 2);
        assert!(!events.contains(&Event::ANYTHING));
    });
}

/// The first comes from a very long path, and the second takes the place that it leaves.
#[test]
fn a_second_libc_is_hooked_as_it_is_loaded_and_retires_nothing() {
    hooked(|| {
        let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
        assert_ne!(unsafe { libc::dladdr(libc::munmap as _, &mut info) }, 0);
        let name = unsafe { CStr::from_ptr(info.dli_fname) };
        let copy = testkit::scratch_dir(&format!("memhooks/{:0>200}", std::process::id()));
        let path = copy.join("libc.so.6");
        std::fs::write(&path, std::fs::read(name.to_str().unwrap()).unwrap()).unwrap();

        for path in [&CString::new(path.to_str().unwrap()).unwrap(), name] {
            let mut second = None;
            let open =
                || unsafe { libc::dlmopen(libc::LM_ID_NEWLM, path.as_ptr(), libc::RTLD_NOW) };
            assert!(!events_of(|| second = Some(Library::new(open()))).contains(&Event::ANYTHING));
            let munmap = second.as_ref().unwrap().symbol(c"munmap");
            assert_ne!(munmap, libc::munmap as *const () as usize);

            let pages = std::mem::ManuallyDrop::new(Pages::new(1));
            let munmap: Change = unsafe { std::mem::transmute(munmap) };
            let heard = events_of(|| munmap(pages.addr, pages.len));
            assert_eq!(
                heard.into_iter().map(Event::range).collect::<Vec<_>>(),
                [range_of(&pages); 2]
            );
            drop(second);
            miss().unwrap();
        }
        std::fs::remove_dir_all(copy).unwrap();
    });
}
