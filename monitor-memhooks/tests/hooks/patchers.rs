//! Another patcher diverts a wrapper at its entry, as UCX, libfabric and Open MPI do.

use crate::recorder::{assert_discard_is_heard, events_of};
use crate::{hooked, miss};
use libc::{c_int, c_void};
use monitor_core::{AddrRange, Event, InlineSubscriber, subscribe_inline};
use monitor_memhooks::MONITOR;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use testkit::isolated;

type Madvise = extern "C" fn(*mut c_void, usize, c_int) -> c_int;

static DIVERTED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn through_syscall(at: *mut c_void, len: usize, advice: c_int) -> c_int {
    DIVERTED.fetch_add(1, SeqCst);
    unsafe { libc::syscall(libc::SYS_madvise, at, len, advice as libc::c_long) as c_int }
}

fn jump_to(target: Madvise) -> Vec<u8> {
    let addr = target as usize;
    cfg_select! {
        // movabs r11, target; jmp r11
        target_arch = "x86_64" => [&[0x49, 0xbb], &addr.to_le_bytes()[..], &[0x41, 0xff, 0xe3]].concat(),
        // ldr x16, .+8; br x16
        target_arch = "aarch64" => [0xd61f_0200_5800_0050, addr].map(usize::to_le_bytes).concat(),
        // The target goes to r12 in four parts; mtctr r12; bctr
        _ => {
            let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (addr >> shift) as u32 & 0xffff);
            let load = [0x3d80_0000 | a, 0x618c_0000 | b, 0x798c_07c6, 0x658c_0000 | c, 0x618c_0000 | d];
            load.into_iter().chain([0x7d89_03a6, 0x4e80_0420]).flat_map(u32::to_le_bytes).collect()
        }
    }
}

const ENTRY: *mut u8 = libc::madvise as *mut u8;

fn protect(extra: c_int) {
    let pages = AddrRange::saturating(ENTRY as usize, 32).to_pages();
    let protection = libc::PROT_READ | libc::PROT_EXEC | extra;
    assert_eq!(unsafe { libc::mprotect(pages.start() as _, pages.len(), protection) }, 0);
}

/// Overwrites the start of `madvise`, and returns what was there.
pub fn overwrite(code: &[u8]) -> Vec<u8> {
    let mut old = code.to_vec();
    protect(libc::PROT_WRITE);
    unsafe { std::ptr::swap_nonoverlapping(ENTRY, old.as_mut_ptr(), code.len()) };
    protect(0);
    old
}

/// Makes `madvise` return 0 without a call that the hooks could hear, and returns what was there.
pub fn silence_madvise() -> Vec<u8> {
    overwrite(&cfg_select! {
        // xor eax, eax; ret
        target_arch = "x86_64" => [0x31, 0xc0, 0xc3],
        // mov w0, #0; ret
        target_arch = "aarch64" => 0xd65f_03c0_5280_0000_u64.to_le_bytes(),
        // li r3, 0; blr, at the global entry and at the local one
        _ => [0x4e80_0020_3860_0000_u64.to_le_bytes(); 2].concat(),
    })
}

/// Makes `madvise` go through `syscall()`, and returns what was there.
pub fn divert_madvise() -> Vec<u8> {
    overwrite(&jump_to(through_syscall))
}

fn assert_both_hear() {
    let before = DIVERTED.load(SeqCst);
    assert_discard_is_heard();
    assert_eq!(DIVERTED.load(SeqCst), before + 1);
}

#[test]
fn an_earlier_patcher_keeps_its_hook() {
    isolated(|| {
        divert_madvise();
        MONITOR.start().unwrap();
        assert_both_hear();
    });
}

#[test]
fn a_later_patcher_causes_a_flush_at_once_and_another_on_the_next_miss() {
    hooked(|| {
        assert_eq!(events_of(|| miss().unwrap()), []);
        assert!(events_of(|| _ = divert_madvise()).contains(&Event::ANYTHING));
        assert!(events_of(|| miss().unwrap()).contains(&Event::ANYTHING));
        assert_eq!(events_of(|| miss().unwrap()), []);
        assert_both_hear();
    });
}

#[test]
fn a_site_is_hooked_when_an_earlier_patcher_puts_it_back() {
    isolated(|| {
        let original = divert_madvise();
        MONITOR.start().unwrap();
        assert!(events_of(|| _ = overwrite(&original)).contains(&Event::ANYTHING));
        miss().unwrap();
        assert_discard_is_heard();
    });
}

#[test]
fn an_earlier_patcher_that_bypasses_libc_is_refused() {
    isolated(|| {
        silence_madvise();
        let refusal = MONITOR.start().unwrap_err().to_string();
        assert!(refusal.contains("a call to madvise was not heard"), "{refusal}");
        assert!(miss().unwrap_err().is_stopped());
    });
}

#[test]
fn a_later_patcher_that_bypasses_libc_stops_the_monitor_until_it_leaves() {
    hooked(|| {
        let ours = silence_madvise();
        assert!(events_of(|| assert!(miss().unwrap_err().is_stopped())).contains(&Event::ANYTHING));
        assert!(miss().unwrap_err().is_stopped());
        assert!(MONITOR.start().is_err());
        overwrite(&ours);
        MONITOR.start().unwrap();
        miss().unwrap();
        assert_discard_is_heard();
    });
}

#[test]
fn code_that_a_patcher_has_open_stays_writable() {
    isolated(|| {
        protect(libc::PROT_WRITE);
        MONITOR.start().unwrap();
        unsafe { ENTRY.write_volatile(ENTRY.read_volatile()) };
        assert_discard_is_heard();
    });
}

/// The miss may fall between the patcher's `mprotect` and its writing, and be the last one.
#[test]
fn a_miss_waits_for_a_patcher_that_has_not_written_yet() {
    hooked(|| {
        protect(libc::PROT_WRITE);
        assert!(events_of(|| miss().unwrap()).contains(&Event::ANYTHING));
        assert_eq!(events_of(|| miss().unwrap()), []);
    });
}

/// Writes as a debugger does, without `mprotect`. Returns what was there.
pub fn poke(addr: usize, code: &[u8]) -> Vec<u8> {
    use std::os::unix::fs::FileExt;
    let old = unsafe { std::slice::from_raw_parts(addr as *const u8, code.len()) }.to_vec();
    let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
    memory.write_all_at(code, addr as u64).unwrap();
    old
}

#[test]
fn poked_code_is_noticed_at_the_next_miss() {
    hooked(|| {
        assert_eq!(events_of(|| _ = poke(ENTRY as usize, &jump_to(through_syscall))), []);
        assert!(events_of(|| miss().unwrap()).contains(&Event::ANYTHING));
        assert_both_hear();
    });
}

/// The code is put back while the hooks are being renewed, so that nothing differs afterwards.
#[test]
fn poked_code_that_is_put_back_still_causes_a_flush() {
    static OURS: std::sync::OnceLock<Vec<u8>> = std::sync::OnceLock::new();
    extern "C" fn leave(at: *mut c_void, len: usize, advice: c_int) -> c_int {
        poke(ENTRY as usize, OURS.get().unwrap());
        through_syscall(at, len, advice)
    }
    hooked(|| {
        OURS.set(poke(ENTRY as usize, &jump_to(leave))).unwrap();
        assert!(events_of(|| miss().unwrap()).contains(&Event::ANYTHING));
        assert_eq!(DIVERTED.load(SeqCst), 1);
    });
}

/// A second miss comes while the first, which has found the hooks bypassed, is about to flush.
#[test]
fn nobody_is_told_of_a_stop_before_the_flush() {
    static FLUSHES: AtomicUsize = AtomicUsize::new(0);
    struct Slow;
    unsafe impl InlineSubscriber for Slow {
        fn on_event(&self, event: Event) {
            static IS_FIRST: AtomicBool = AtomicBool::new(true);
            if event == Event::ANYTHING {
                if IS_FIRST.swap(false, SeqCst) {
                    FLUSHING.wait();
                    std::thread::sleep(std::time::Duration::from_millis(300));
                }
                FLUSHES.fetch_add(1, SeqCst);
            }
        }
    }
    static FLUSHING: Barrier = Barrier::new(2);
    hooked(|| {
        silence_madvise();
        let _subscription = subscribe_inline(AddrRange::ALL, Slow).unwrap();
        let first = std::thread::spawn(miss);
        FLUSHING.wait();
        assert!(miss().unwrap_err().is_stopped());
        assert_ne!(FLUSHES.load(SeqCst), 0);
        assert!(first.join().unwrap().is_err());
    });
}
