//! The system calls that are hooked.

use monitor_core::Unheard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
    /// Every other patcher needs it, and before Linux 5.19 it can lead to a change of pages.
    Mprotect,
    PkeyMprotect,
    /// It changes no page itself, but makes a ring through which advice can be given.
    IoUringSetup,
    /// It is the only sign of a ring that was made before the hooks, and has neither a descriptor
    /// nor a mapping.
    IoUringEnter,
    /// The multiplexer through which POWER's libc makes System V calls.
    #[cfg(target_arch = "powerpc64")]
    Ipc,
}

/// No hooked call has a number this high.
pub(crate) const NUMBER_LIMIT: usize = 512;

/// Indexed by number. The stubs read it, to let other calls pass.
pub(crate) static IS_HOOKED: [AtomicBool; NUMBER_LIMIT] = {
    let mut table = [const { AtomicBool::new(false) }; NUMBER_LIMIT];
    let mut number = 0;
    while number < NUMBER_LIMIT {
        table[number] = AtomicBool::new(Call::from_number(number).is_some());
        number += 1;
    }
    table
};

/// These are no [`Call`]s, because they are hooked only on old kernels.
pub(crate) const FORKS: &[usize] = &[
    #[cfg(not(target_arch = "aarch64"))]
    (libc::SYS_fork as _),
    libc::SYS_clone as _,
    libc::SYS_clone3 as _,
];
/// What a hook returns to have the site make the call. The kernel never returns it.
pub(crate) const LEFT_TO_SITE: isize = -4096;

/// Whether the call with this number is a fork, and forks are hooked.
pub(crate) fn is_hooked_fork(number: usize) -> bool {
    FORKS.contains(&number) && IS_HOOKED[number].load(Relaxed)
}

// The libc crate lacks these on POWER.
cfg_select! {
    target_arch = "powerpc64" => {
        const SHMAT: libc::c_long = 397;
        const SHMDT: libc::c_long = 398;
        const PKEY_MPROTECT: libc::c_long = 386;
    }
    _ => {
        use libc::{SYS_pkey_mprotect as PKEY_MPROTECT, SYS_shmat as SHMAT, SYS_shmdt as SHMDT};
    }
}

/// What a call could do if nobody heard it. The milder comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// It could drop pages, but would leave the mappings as they are.
    Discards,
    Anything,
}

impl From<Effect> for Unheard {
    fn from(effect: Effect) -> Self {
        if effect == Effect::Discards { Self::Discards } else { Self::Anything }
    }
}

impl Call {
    pub(crate) fn effect(self) -> Option<Effect> {
        match self {
            Self::IoUringEnter => None,
            Self::Madvise | Self::ProcessMadvise | Self::IoUringSetup => Some(Effect::Discards),
            _ => Some(Effect::Anything),
        }
    }

    /// Like the kernel, this ignores the upper half of the register.
    #[inline]
    pub(crate) const fn from_number(number: usize) -> Option<Self> {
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
            PKEY_MPROTECT => Self::PkeyMprotect,
            libc::SYS_io_uring_setup => Self::IoUringSetup,
            libc::SYS_io_uring_enter => Self::IoUringEnter,
            #[cfg(target_arch = "powerpc64")]
            libc::SYS_ipc => Self::Ipc,
            _ => return None,
        })
    }
}
