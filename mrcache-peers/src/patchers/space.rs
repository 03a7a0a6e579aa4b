//! Looking around the address space, while other threads may change it.

use monitor_core::AddrRange;
use mrcache_process::for_each_mapping;
use mrcache_process::heap::{self, NoMemory};
use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// An executable mapping.
struct Code {
    range: AddrRange,
    path: Option<PathBuf>,
}

pub(super) struct Space {
    code: Vec<Code>,
    pipe: (PipeReader, PipeWriter),
}

impl Space {
    pub(super) fn open() -> io::Result<Self> {
        let (mut code, mut kept) = (Vec::new(), Ok(()));
        for_each_mapping(|mapping| {
            if mapping.executable {
                let path = mapping.name.starts_with(b"/").then(|| owned_path(mapping.name));
                let keep = |path| heap::push(&mut code, Code { range: mapping.range, path });
                kept = path.transpose().and_then(keep);
            }
            if kept.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        kept?;
        Ok(Self { code, pipe: io::pipe()? })
    }

    /// The executable mappings that have no file.
    pub(super) fn generated_code(&self) -> impl Iterator<Item = AddrRange> {
        self.code.iter().filter(|code| code.path.is_none()).map(|code| code.range)
    }

    /// The file that the code at `addr` comes from.
    pub(super) fn file_at(&self, addr: usize) -> Option<&Path> {
        let byte = AddrRange::saturating(addr, 1);
        self.code.iter().find(|code| code.range.contains(byte))?.path.as_deref()
    }

    /// Copies through a pipe, so that memory which has gone gives `None` and not a signal.
    pub(super) fn read<const N: usize>(&self, addr: usize) -> Option<[u8; N]> {
        // SAFETY: the kernel checks the address. A sanitizer would object to libc's `write`.
        let written = unsafe { libc::syscall(libc::SYS_write, self.pipe.1.as_raw_fd(), addr, N) };
        let (mut bytes, written) = ([0; N], usize::try_from(written).ok()?);
        (&self.pipe.0).read_exact(&mut bytes[..written]).ok()?;
        (written == N).then_some(bytes)
    }
}

pub(super) fn owned_path(bytes: &[u8]) -> Result<PathBuf, NoMemory> {
    Ok(OsString::from_vec(heap::collect(bytes.iter().copied())?).into())
}
