//! The addresses of libc's memory functions: those that other patchers divert.

use monitor_core::Refusal;
use mrcache_process::Library;
use std::ffi::CStr;

/// One address for each function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Functions {
    pub(crate) mmap: usize,
    pub(crate) munmap: usize,
    pub(crate) mremap: usize,
    pub(crate) madvise: usize,
    pub(crate) shmat: usize,
    pub(crate) shmdt: usize,
    pub(crate) brk: usize,
    pub(crate) sbrk: usize,
    pub(crate) syscall: usize,
}

pub(crate) struct Wrappers {
    /// libc's own, which its allocator calls.
    pub(crate) in_libc: Functions,
    /// What the names mean to the program. A preloaded library may have taken them.
    pub(crate) linked: Functions,
    /// A function of glibc's dynamic loader. A static program has none, and musl's is its libc.
    loader: Option<usize>,
}

impl Wrappers {
    /// Takes the dynamic loader's lock.
    pub(crate) fn find() -> Result<Self, Refusal> {
        let loader = symbol(Library::GLOBAL, c"_dl_allocate_tls");
        let cannot = Refusal::new("the dynamic loader cannot open libc.so.6, or has no memory to");
        let libc = loader.map(|_| Library::loaded(c"libc.so.6").ok_or(cannot)).transpose()?;
        Ok(Self { in_libc: Functions::of(libc), linked: Functions::of(None), loader })
    }

    /// The first byte of each of libc's functions.
    pub(crate) fn entries(&self) -> [usize; 9] {
        let Functions { mmap, munmap, mremap, madvise, shmat, shmdt, brk, sbrk, syscall } =
            self.in_libc;
        [mmap, munmap, mremap, madvise, shmat, shmdt, brk, sbrk, syscall]
    }

    /// An address in each object that must be hooked and stays loaded: libc and the loader.
    pub(crate) fn anchors(&self) -> impl Iterator<Item = usize> {
        self.entries().into_iter().chain(self.loader)
    }

    /// An address in the loader's code, which a static program has none of.
    pub(crate) fn loader(&self) -> Option<usize> {
        self.loader
    }

    /// Whether libc is part of the program's own code.
    pub(crate) fn is_static(&self) -> bool {
        self.loader.is_none()
    }
}

impl Functions {
    fn of(library: Option<Library>) -> Self {
        let pick = |name, linked: *const ()| {
            library.and_then(|library| symbol(library, name)).unwrap_or(linked as usize)
        };
        Self {
            mmap: pick(c"mmap", libc::mmap as _),
            munmap: pick(c"munmap", libc::munmap as _),
            mremap: pick(c"mremap", libc::mremap as _),
            madvise: pick(c"madvise", libc::madvise as _),
            shmat: pick(c"shmat", libc::shmat as _),
            shmdt: pick(c"shmdt", libc::shmdt as _),
            brk: pick(c"brk", libc::brk as _),
            sbrk: pick(c"sbrk", libc::sbrk as _),
            syscall: pick(c"syscall", libc::syscall as _),
        }
    }
}

fn symbol(library: Library, name: &CStr) -> Option<usize> {
    library.address(name).map(|addr| addr.as_ptr() as usize)
}
