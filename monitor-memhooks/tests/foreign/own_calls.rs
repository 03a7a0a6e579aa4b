//! Each test has this whole program's code searched, and so finds all of the assembly below.

use monitor_core::{AddrRange, Event, InlineSubscriber, Role, Unheard, subscribe_inline};
use monitor_memhooks::MONITOR;
use std::arch::{asm, global_asm};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{FailingHeap, Pages, isolated};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

/// `mov eax, 11`, `syscall` and `ret`.
const UNMAP: [u8; 8] = [0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0xc3];

static CONSTANT: [u8; 8] = UNMAP;

global_asm!(
    ".pushsection .text",
    ".macro function name",
    ".globl \\name",
    "\\name:",
    ".cfi_startproc",
    ".endm",
    // Discards a page, and copies 32 bytes from its fourth argument to its fifth through `ymm7`.
    "function discard_with_vector",
    "vmovdqu ymm7, [rcx]",
    "mov eax, 28",
    "syscall",
    "vmovdqu [r8], ymm7",
    "ret",
    ".cfi_endproc",
    // The number is its fourth argument, and no instruction is as long as a jump.
    "function call_with_little_room",
    "mov rax, rcx",
    "mov r10, r8",
    "syscall",
    "ret",
    ".cfi_endproc",
    "function with_a_table",
    "ret",
    ".globl TABLE_IN_FUNCTION",
    "TABLE_IN_FUNCTION: .byte 0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0xc3",
    ".cfi_endproc",
    ".globl TABLE_IN_CODE",
    "TABLE_IN_CODE: .byte 0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0xc3",
    ".popsection",
);

unsafe extern "C" {
    fn discard_with_vector(
        addr: usize,
        len: usize,
        advice: i32,
        from: &[u8; 32],
        to: &mut [u8; 32],
    ) -> isize;
    fn call_with_little_room(
        first: usize,
        second: usize,
        third: i32,
        number: libc::c_long,
    ) -> isize;
    static TABLE_IN_FUNCTION: [u8; 8];
    static TABLE_IN_CODE: [u8; 8];
}

/// Counts events, and wipes the vector registers as any function may.
struct Vandal(AtomicUsize);

unsafe impl InlineSubscriber for Vandal {
    fn on_event(&self, _: Event) {
        self.0.fetch_add(1, SeqCst);
        if is_x86_feature_detected!("avx") {
            unsafe { asm!("vzeroall", clobber_abi("C")) };
        }
    }
}

static VANDAL: Vandal = Vandal(AtomicUsize::new(0));

/// Runs `body` on a watched page, once all code has been read.
fn surveyed(body: impl FnOnce(&Pages)) {
    isolated(|| {
        let page = Pages::new(1);
        let range = AddrRange::saturating(page.addr, page.len);
        MONITOR.start().unwrap();
        MONITOR.watch(range, Role::Sole).unwrap();
        let _subscription = subscribe_inline(range, &VANDAL).unwrap();
        body(&page);
    });
}

#[test]
fn a_patched_call_is_heard_and_keeps_the_wide_registers() {
    if !is_x86_feature_detected!("avx") {
        return testkit::skip("the processor has no AVX");
    }
    surveyed(|page| {
        let (from, mut to) = ([7; 32], [0; 32]);
        let result =
            unsafe { discard_with_vector(page.addr, 1, libc::MADV_DONTNEED, &from, &mut to) };
        assert_eq!((result, to, VANDAL.0.load(SeqCst)), (0, from, 1));
    });
}

#[test]
fn a_site_with_little_room_passes_on_every_call_and_its_result() {
    surveyed(|page| unsafe {
        let pid = call_with_little_room(0, 0, 0, libc::SYS_getpid);
        assert_eq!((pid, VANDAL.0.load(SeqCst)), (std::process::id() as isize, 0));
        let discard = |addr| call_with_little_room(addr, 1, libc::MADV_DONTNEED, libc::SYS_madvise);
        assert_eq!((discard(page.addr), VANDAL.0.load(SeqCst)), (0, 1));
        assert_eq!(discard(page.addr + 1), -libc::EINVAL as isize);
    });
}

#[test]
fn a_patch_that_is_moved_from_under_its_code_is_made_again() {
    surveyed(|page| unsafe {
        let size = monitor_core::page_size();
        let code = (call_with_little_room as *const ()).addr() & !(size - 1);
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP) as usize;
        if libc::syscall(libc::SYS_mremap, code, size, size, flags, 0_usize) == -1 {
            return testkit::skip("the kernel cannot move a file's pages so");
        }
        assert_ne!(VANDAL.0.load(SeqCst), 0);
        testkit::eventually("the call is heard again", || {
            _ = MONITOR.watch(AddrRange::saturating(page.addr, page.len), Role::Sole);
            let before = VANDAL.0.load(SeqCst);
            call_with_little_room(page.addr, 1, libc::MADV_DONTNEED, libc::SYS_madvise);
            VANDAL.0.load(SeqCst) > before
        });
    });
}

#[test]
fn data_is_never_patched_and_among_code_it_counts_as_a_blind_spot() {
    surveyed(|_| {
        for table in [&raw const CONSTANT, &raw const TABLE_IN_FUNCTION, &raw const TABLE_IN_CODE] {
            assert_eq!(unsafe { table.read_volatile() }, UNMAP);
        }
        let spot = MONITOR.blind_spot().unwrap();
        assert_eq!(spot.unheard(), Unheard::Anything);
        assert!(
            spot.reason().contains(std::env::current_exe().unwrap().to_str().unwrap()),
            "{spot}"
        );
    });
}

#[test]
#[cfg(not(target_feature = "crt-static"))]
fn a_search_that_runs_out_of_memory_vouches_for_nothing_and_a_later_one_finishes() {
    isolated(|| {
        let page = Pages::new(1);
        let range = AddrRange::saturating(page.addr, page.len);
        let check = |started: Result<(), monitor_core::Refusal>| {
            assert!(started.is_err() || MONITOR.blind_spot().is_some());
            MONITOR.start().unwrap();
            testkit::eventually("the code has been read", || {
                MONITOR.watch(range, Role::Sole).unwrap();
                MONITOR.blind_spot().is_none_or(|spot| spot.unheard() != Unheard::NotKnownYet)
            });
            let _subscription = subscribe_inline(range, &VANDAL).unwrap();
            unsafe { call_with_little_room(page.addr, 1, libc::MADV_DONTNEED, libc::SYS_madvise) };
            assert_eq!(VANDAL.0.load(SeqCst), 1);
            assert_eq!(MONITOR.blind_spot().unwrap().unheard(), Unheard::Anything);
        };
        assert!(testkit::with_each_allocation_failing(|| MONITOR.start(), check) > 50);
    });
}
