//! The routes by which a memory call reaches the kernel.

use crate::library::load;
use io_uring::{IoUring, opcode};
use libc::c_long;
use std::io;
use std::sync::OnceLock;

type MakeCall = unsafe extern "C" fn(c_long, &[usize; 6]) -> isize;

static UNPATCHABLE: OnceLock<MakeCall> = OnceLock::new();

/// How a call is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// libc's function of that name, or libc for itself.
    Libc,
    /// libc's `syscall()`.
    Syscall,
    /// The program's own instruction.
    Inline,
    /// An instruction that cannot be patched, in a library that is loaded after the cache has opened.
    Unpatchable,
    /// `IORING_OP_MADVISE`.
    Uring,
    /// An instruction that the hooks neither hear nor know of. Scenarios set the scene with it, so
    /// that only the call which they are about can give notice.
    Unheard,
}

impl Route {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Libc => "libc",
            Self::Syscall => "syscall",
            Self::Inline => "inline",
            Self::Unpatchable => "unpatchable",
            Self::Uring => "io_uring",
            Self::Unheard => "unheard",
        }
    }

    pub(crate) fn is_heard_by_hooks(self) -> bool {
        matches!(self, Self::Libc | Self::Syscall | Self::Inline)
    }

    /// Brings into the process what this route needs. Doing that later would retire every entry,
    /// and so let a scenario pass whatever became of its call.
    pub(crate) fn prepare(self) -> io::Result<()> {
        if self == Self::Uring {
            std::mem::forget(IoUring::new(1)?);
        } else if self == Self::Unpatchable && UNPATCHABLE.get().is_none() {
            let (_, function) =
                load(include_bytes!(concat!(env!("OUT_DIR"), "/unpatchable.so")), c"make_call")?;
            // SAFETY: the function has this type.
            _ = UNPATCHABLE.set(unsafe { std::mem::transmute::<usize, MakeCall>(function) });
        }
        Ok(())
    }

    /// Makes system call `number`.
    ///
    /// # Safety
    /// That of the call.
    pub(crate) unsafe fn call(self, number: c_long, given: &[usize]) -> io::Result<usize> {
        let mut args = [0; 6];
        args[..given.len()].copy_from_slice(given);
        let [a, b, c, d, e, f] = args;
        let from_libc = |result| if result == -1 { -errno() } else { result };
        // SAFETY: the caller's promise.
        let result = unsafe {
            match self {
                Self::Libc => from_libc(wrapper(number, args)),
                Self::Syscall => from_libc(libc::syscall(number, a, b, c, d, e, f) as isize),
                Self::Inline => inline(number, args),
                Self::Unpatchable => UNPATCHABLE.get().expect("it is prepared")(number, &args),
                Self::Unheard => unheard(number, args),
                Self::Uring => {
                    assert_eq!(number, libc::SYS_madvise);
                    advise_through_a_ring(a, b, c)?
                }
            }
        };
        match result {
            -4095..0 => Err(io::Error::from_raw_os_error(-result as i32)),
            _ => Ok(result as usize),
        }
    }
}

fn errno() -> isize {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) as isize
}

/// # Safety
/// That of the call.
unsafe fn wrapper(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    // SAFETY: the caller's promise. The function that is looked up has that type.
    unsafe {
        match number {
            libc::SYS_mmap => libc::mmap(a as _, b, c as _, d as _, e as _, f as _) as isize,
            libc::SYS_munmap => libc::munmap(a as _, b) as isize,
            libc::SYS_mremap => libc::mremap(a as _, b, c, d as _, e) as isize,
            libc::SYS_madvise => libc::madvise(a as _, b, c as _) as isize,
            libc::SYS_brk => libc::brk(a as _) as isize,
            libc::SYS_shmat => libc::shmat(a as _, b as _, c as _) as isize,
            libc::SYS_shmdt => libc::shmdt(a as _) as isize,
            libc::SYS_remap_file_pages => {
                libc::remap_file_pages(a as _, b, c as _, d, e as _) as isize
            }
            libc::SYS_process_madvise => {
                type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> isize;
                let found = libc::dlsym(libc::RTLD_DEFAULT, c"process_madvise".as_ptr());
                match std::mem::transmute::<*mut libc::c_void, Option<Function>>(found) {
                    Some(process_madvise) => process_madvise(a, b, c, d, e),
                    None => -libc::ENOSYS as isize, // glibc has it from 2.36.
                }
            }
            _ => unreachable!("no scenario makes system call {number} through its wrapper"),
        }
    }
}

/// Defines a function that makes a system call with its own instruction, and the code to follow that on
/// x86-64 and on aarch64.
macro_rules! with_own_instruction {
    ($name:ident, $after_syscall:literal, $after_svc:literal) => {
        /// # Safety
        /// That of the call.
        #[allow(unused_variables, reason = "on other processors")]
        #[inline(never)] // The hooks may refuse to patch a caller that has a jump table.
        unsafe fn $name(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
            let result;
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the caller's promise, and the kernel's calling convention.
            unsafe {
                std::arch::asm!(
                    "syscall", $after_syscall, inlateout("rax") number as isize => result,
                    in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                    lateout("rcx") _, lateout("r11") _, options(nostack),
                );
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            unsafe {
                std::arch::asm!(
                    "svc 0", $after_svc, in("x8") number, inlateout("x0") a => result,
                    in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack),
                );
            }
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            {
                result = -libc::ENOSYS as isize;
            }
            result
        }
    };
}

with_own_instruction!(inline, "", "");
// The hooks mark their own way into the kernel like this, and their search passes over it.
with_own_instruction!(unheard, ".byte 0x0f, 0x1f, 0x80; .ascii \"mrch\"", "b .+8; .ascii \"mrch\"");

/// # Safety
/// That of `madvise`.
unsafe fn advise_through_a_ring(addr: usize, len: usize, advice: usize) -> io::Result<isize> {
    let mut ring = IoUring::new(1)?;
    let operation = opcode::Madvise::new(addr as _, len as _, advice as _).build();
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(&operation) }.map_err(io::Error::other)?;
    ring.submit_and_wait(1)?;
    Ok(ring.completion().next().expect("we waited for it").result() as isize)
}
