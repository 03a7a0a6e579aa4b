//! The allocators that the scenarios run under, set to give pages back at once.

use std::ffi::{CStr, c_void};
use std::fs;
use std::process::Command;

/// An allocator, and its settings.
#[derive(Debug, PartialEq, Eq)]
pub struct Allocator {
    /// Its name in filters and in the grid.
    pub name: &'static str,
    /// The library to preload, and the Debian package that has it.
    library: Option<(&'static str, &'static str)>,
    variables: &'static [(&'static str, &'static str)],
}

const JEMALLOC: Option<(&str, &str)> = Some(("libjemalloc.so.2", "libjemalloc2"));

/// The first is libc's own.
pub const ALLOCATORS: &[Allocator] = &[
    Allocator { name: "glibc", library: None, variables: &[] },
    Allocator {
        name: "jemalloc",
        library: JEMALLOC,
        variables: &[("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0")],
    },
    Allocator {
        name: "jemalloc-bg",
        library: JEMALLOC,
        variables: &[("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0,background_thread:true")],
    },
    Allocator {
        name: "mimalloc",
        library: Some(("libmimalloc.so.2", "libmimalloc2.0")),
        // The option was renamed in 2.1.
        variables: &[("MIMALLOC_DECOMMIT_DELAY", "0"), ("MIMALLOC_PURGE_DELAY", "0")],
    },
    Allocator {
        name: "tcmalloc",
        library: Some(("libtcmalloc_minimal.so.4", "libtcmalloc-minimal4")),
        variables: &[("TCMALLOC_AGGRESSIVE_DECOMMIT", "true")],
    },
];

impl Allocator {
    /// Makes `command` run under this allocator.
    pub(crate) fn preload_into(&self, command: &mut Command) {
        command.envs(self.variables.iter().copied());
        command.envs(self.library.map(|(library, _)| ("LD_PRELOAD", library)));
    }

    /// The loader only warns of a library that it cannot preload, so the process has to look.
    pub(crate) fn check_loaded(&self) -> Result<(), String> {
        let Some((library, package)) = self.library else { return Ok(()) };
        let maps = fs::read_to_string("/proc/self/maps").map_err(|error| error.to_string())?;
        let missing = || format!("{library} is not installed; Debian has it in {package}");
        maps.contains(library).then_some(()).ok_or_else(missing)
    }
}

/// Asks whichever allocator is in use to give its free pages back.
pub(crate) fn trim() {
    let call = |name: &CStr, argument: usize| {
        // SAFETY: each of these functions takes at most one integer.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let function = std::mem::transmute::<*mut c_void, Option<extern "C" fn(usize)>>(found);
            function.inspect(|function| function(argument));
        }
    };
    call(c"malloc_trim", 0);
    call(c"mi_collect", 1);
    call(c"MallocExtension_ReleaseFreeMemory", 0);
}
