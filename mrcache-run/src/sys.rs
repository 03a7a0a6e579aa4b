//! The calls that `std` lacks.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, io, ptr};

// With the unwinder inside, the launcher has one library fewer to load before each program.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

fn c_string(text: impl AsRef<OsStr>) -> CString {
    CString::new(text.as_ref().as_bytes()).expect("arguments and variables have no zero byte")
}

pub(crate) fn may_execute(path: &Path) -> bool {
    // SAFETY: the path is a C string.
    unsafe { libc::access(c_string(path).as_ptr(), libc::X_OK) == 0 }
}

/// Whether running the file would give this user other IDs, or capabilities.
pub(crate) fn raises_privileges(path: &Path) -> bool {
    let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { return false };
    let (path, attribute) = (c_string(path), c"security.capability");
    // SAFETY: the names are C strings, and with a size of 0 nothing is written.
    let (user, group, has_capabilities) = unsafe {
        let size = libc::getxattr(path.as_ptr(), attribute.as_ptr(), ptr::null_mut(), 0);
        (libc::getuid(), libc::getgid(), size > 0)
    };
    let has_mode = |bits| file.mode() & bits == bits;
    has_mode(libc::S_ISUID) && file.uid() != user
        || has_mode(libc::S_ISGID | libc::S_IXGRP) && file.gid() != group
        || has_capabilities && user != 0
}

/// Replaces this process, or returns why it could not. `Command::exec` would also reset `SIGPIPE`.
pub(crate) fn execute(
    path: &Path,
    command: &[OsString],
    changes: &[(&str, OsString)],
) -> io::Error {
    let words: Vec<CString> = command.iter().map(c_string).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    let path = c_string(path);
    // SAFETY: the process has one thread, and the list of C strings ends with a null pointer.
    unsafe {
        changes.iter().for_each(|(name, value)| env::set_var(name, value));
        libc::execvp(path.as_ptr(), pointers.as_ptr());
    }
    io::Error::last_os_error()
}
