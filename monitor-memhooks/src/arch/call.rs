//! The system calls that are hooked.

/// A hooked system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Mmap,
    Munmap,
    Mremap,
    Brk,
    Madvise,
    ProcessMadvise,
    Shmat,
    Shmdt,
    RemapFilePages,
    /// Changes no page, but every other patcher needs it.
    Mprotect,
    /// The multiplexer through which POWER's libc makes System V calls.
    #[cfg(target_arch = "powerpc64")]
    Ipc,
}

/// No hooked call has a number this high.
pub(crate) const NUMBER_LIMIT: usize = 512;

/// Indexed by number. The stubs read it, to let other calls pass.
pub(crate) static IS_HOOKED: [bool; NUMBER_LIMIT] = {
    let mut table = [false; NUMBER_LIMIT];
    let mut number = 0;
    while number < NUMBER_LIMIT {
        table[number] = Call::from_number(number).is_some();
        number += 1;
    }
    table
};

/// The libc crate lacks these two on POWER.
#[cfg(target_arch = "powerpc64")]
const SHMAT_AND_SHMDT: (libc::c_long, libc::c_long) = (397, 398);
#[cfg(not(target_arch = "powerpc64"))]
const SHMAT_AND_SHMDT: (libc::c_long, libc::c_long) = (libc::SYS_shmat, libc::SYS_shmdt);

impl Call {
    /// Like the kernel, this ignores the upper half of the register.
    #[inline]
    pub(crate) const fn from_number(number: usize) -> Option<Self> {
        const SHMAT: libc::c_long = SHMAT_AND_SHMDT.0;
        const SHMDT: libc::c_long = SHMAT_AND_SHMDT.1;
        Some(match number as u32 as libc::c_long {
            libc::SYS_mmap => Self::Mmap,
            libc::SYS_munmap => Self::Munmap,
            libc::SYS_mremap => Self::Mremap,
            libc::SYS_brk => Self::Brk,
            libc::SYS_madvise => Self::Madvise,
            libc::SYS_process_madvise => Self::ProcessMadvise,
            SHMAT => Self::Shmat,
            SHMDT => Self::Shmdt,
            libc::SYS_remap_file_pages => Self::RemapFilePages,
            libc::SYS_mprotect => Self::Mprotect,
            #[cfg(target_arch = "powerpc64")]
            libc::SYS_ipc => Self::Ipc,
            _ => return None,
        })
    }
}
