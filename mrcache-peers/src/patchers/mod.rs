//! Finding out who else diverts libc's memory functions.

#[deny(unsafe_code)]
mod jump;
mod space;

use monitor_core::page_size;
use mrcache_process::Library;
use mrcache_process::heap::{self, NoMemory};
use space::{Space, owned_path};
use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Which library a patcher is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PatcherKind {
    /// UCX's libucm.
    Ucx,
    /// libfabric's `memhooks` monitor.
    Libfabric,
    /// Open MPI's `patcher` component.
    OpenMpi,
    /// Another copy of mrcache, with its `memhooks` running.
    Mrcache,
    /// Anything else: a sanitizer, a profiler, or a peer that is linked statically.
    Unknown,
}

impl PatcherKind {
    fn of(library: Option<&Path>) -> Self {
        let name = library.and_then(Path::file_name).unwrap_or_default().as_bytes();
        let prefixes =
            [("libucm", Self::Ucx), ("libfabric", Self::Libfabric), ("libopen-pal", Self::OpenMpi)];
        prefixes
            .iter()
            .find(|(prefix, _)| name.starts_with(prefix.as_bytes()))
            .map_or(Self::Unknown, |it| it.1)
    }
}

impl fmt::Display for PatcherKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ucx => "UCX",
            Self::Libfabric => "libfabric",
            Self::OpenMpi => "Open MPI",
            Self::Mrcache => "another mrcache",
            Self::Unknown => "unknown",
        })
    }
}

/// A library that diverts some of libc's memory functions. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patcher {
    kind: PatcherKind,
    library: Option<PathBuf>,
    functions: Vec<&'static str>,
}

impl Patcher {
    /// Which library it is.
    pub fn kind(&self) -> PatcherKind {
        self.kind
    }

    /// The file that its hooks are in, unless they are generated code.
    pub fn library(&self) -> Option<&Path> {
        self.library.as_deref()
    }

    /// The functions that lead to it. One that a later patcher has taken over is not among them:
    /// UCX with only `sbrk` left no longer hears of unmaps. A copy of mrcache hooks system calls
    /// and takes no function from anyone, so its list is empty.
    pub fn functions(&self) -> &[&'static str] {
        &self.functions
    }
}

impl fmt::Display for Patcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(library) = &self.library {
            write!(f, " ({})", library.display())?;
        }
        if !self.functions.is_empty() {
            write!(f, ": {}", heap::joined(|| &self.functions, ", "))?;
        }
        Ok(())
    }
}

/// The libraries, other than this copy of mrcache, that divert libc's memory functions right now:
/// by a jump at a function's entry (read on x86-64 and aarch64), or by taking over its name.
///
/// A library that is loaded but has not patched yet is not listed. It changes nothing, and may be
/// called at any time from any thread. It fails without memory, or if the list of mappings or a
/// pipe does not open.
pub fn patchers() -> io::Result<Vec<Patcher>> {
    let space = Space::open()?;
    let mut found: Vec<Patcher> = Vec::new();
    let mut add = |kind, library: Option<&Path>, function| -> Result<(), NoMemory> {
        let known = found.iter().position(|it| (it.kind, it.library()) == (kind, library));
        let at = known.unwrap_or(found.len());
        if known.is_none() {
            let library =
                library.map(|path| owned_path(path.as_os_str().as_bytes())).transpose()?;
            heap::push(&mut found, Patcher { kind, library, functions: Vec::new() })?;
        }
        match function {
            Some(name) if !found[at].functions.contains(&name) => {
                heap::push(&mut found[at].functions, name)
            }
            _ => Ok(()),
        }
    };

    for (name, own, linked) in functions() {
        let jump = space.read::<{ jump::LEN }>(own).and_then(|code| jump::target(&code, own));
        for target in jump.into_iter().chain((linked != own).then_some(linked)) {
            let library = space.file_at(target);
            let page = target & !(page_size() - 1);
            if library != space.file_at(own) && stub_behind(&space, page).is_none() {
                add(PatcherKind::of(library), library, Some(name))?;
            }
        }
    }

    let ours = space.file_at(patchers as *const () as usize);
    for code in space.generated_code() {
        // Trampolines take a few pages. A large mapping is a compiler's, which they may adjoin.
        let pages = (code.start()..code.end()).step_by(page_size());
        let (first, last) = (pages.clone().take(64), pages.skip(64).rev().take(64));
        for stub in first.chain(last).filter_map(|page| stub_behind(&space, page)) {
            if space.file_at(stub) != ours {
                add(PatcherKind::Mrcache, space.file_at(stub), None)?;
            }
        }
    }
    Ok(found)
}

/// Each page of `memhooks`' trampolines starts with a mark, and then an address in its library.
fn stub_behind(space: &Space, page: usize) -> Option<usize> {
    let link = space.read::<{ 16 + size_of::<usize>() }>(page)?;
    link.starts_with(b"mrcache hook v").then_some(usize::from_ne_bytes(*link.last_chunk()?))
}

/// Each function's name, its address in libc, and the address that the name has for us.
fn functions() -> [(&'static str, usize, usize); 8] {
    let linked: [(&CStr, *const ()); 8] = [
        (c"mmap", libc::mmap as _),
        (c"munmap", libc::munmap as _),
        (c"mremap", libc::mremap as _),
        (c"madvise", libc::madvise as _),
        (c"shmat", libc::shmat as _),
        (c"shmdt", libc::shmdt as _),
        (c"brk", libc::brk as _),
        (c"sbrk", libc::sbrk as _),
    ];
    let glibc = Library::loaded(c"libc.so.6");
    linked.map(|(name, linked)| {
        let own = glibc.as_ref().and_then(|glibc| glibc.address(name));
        let own = own.map_or(linked.addr(), |own| own.addr().get());
        (name.to_str().unwrap_or_default(), own, linked.addr())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// MPICH's `libmpi` may have a libfabric or a UCX inside. Open MPI's has no hooks.
    #[test]
    fn only_libopen_pal_is_taken_for_open_mpi() {
        let kind = |path| PatcherKind::of(Some(Path::new(path)));
        assert_eq!(kind("/usr/lib/libopen-pal.so.40"), PatcherKind::OpenMpi);
        assert_eq!(kind("/usr/lib/libmpi.so.12"), PatcherKind::Unknown);
    }
}
