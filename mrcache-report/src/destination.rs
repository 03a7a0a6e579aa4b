//! Where the report goes.

use super::sys;
use mrcache_log::output::write_all;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::secure_variable;
use std::ffi::{CStr, OsStr};
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;

const FOR_NOTHING: [&str; 6] = ["", "off", "0", "no", "false", "none"];
const FOR_STDERR: [&str; 5] = ["stderr", "on", "1", "yes", "true"];

pub(super) enum Destination {
    Stream(i32),
    /// An absolute path, with its final zero.
    File(Vec<u8>),
}

impl Destination {
    /// A relative name counts from the present working directory, which the program may leave.
    pub(super) fn from_env() -> Result<Option<Self>, NoMemory> {
        let value = secure_variable(c"MRCACHE_REPORT").unwrap_or_default();
        let value = match value.to_bytes().trim_ascii() {
            [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
            plain => plain,
        };
        let is = |word: &str| value.eq_ignore_ascii_case(word.as_bytes());
        if FOR_NOTHING.into_iter().any(is) {
            return Ok(None);
        } else if FOR_STDERR.into_iter().any(is) {
            return Ok(Some(Self::Stream(libc::STDERR_FILENO)));
        } else if is("stdout") {
            return Ok(Some(Self::Stream(libc::STDOUT_FILENO)));
        }
        let mut path = if value.starts_with(b"/") { Vec::new() } else { sys::working_folder()? };
        fill_in(value, &mut path)?;
        heap::push(&mut path, 0)?;
        Ok(Some(Self::File(path)))
    }

    pub(super) fn wants_json(&self) -> bool {
        let has_ending = |path: &[u8]| {
            let ending = path.rsplit(|byte| *byte == b'.').next().unwrap_or_default();
            ending.eq_ignore_ascii_case(b"json\0") || ending.eq_ignore_ascii_case(b"jsonl\0")
        };
        matches!(self, Self::File(path) if has_ending(path))
    }

    /// A file is added to, so that processes which share it lose nothing. If it cannot be written,
    /// the report goes to standard error after the reason.
    pub(super) fn write(&self, report: impl Display) {
        let report = heap::text(report);
        match self {
            Self::Stream(stream) => drop(write_all(*stream, report.as_bytes())),
            Self::File(path) => {
                let path = CStr::from_bytes_until_nul(path).unwrap_or_default();
                if let Err(cause) = sys::append(path, report.as_bytes()) {
                    Self::complain(path, &cause, &report);
                }
            }
        }
    }

    fn complain(path: &CStr, cause: &io::Error, report: &str) {
        Self::Stream(libc::STDERR_FILENO).write(heap::text(format_args!(
            "mrcache[{}] MRCACHE_REPORT: cannot write {}: {}\n{report}",
            std::process::id(),
            OsStr::from_bytes(path.to_bytes()).display(),
            heap::shown(cause)
        )));
    }
}

/// Adds `name` to `path`, with its places for the rank, the process ID and the host filled in.
fn fill_in(mut name: &[u8], path: &mut Vec<u8>) -> Result<(), NoMemory> {
    while let [first, after_first @ ..] = name {
        let filling = match name {
            [b'%', b'r', ..] => Some(heap::string(sys::rank().unwrap_or(0))?),
            [b'%', b'p', ..] => Some(heap::string(std::process::id())?),
            [b'%', b'h', ..] => Some(heap::string(sys::host_name())?),
            [b'%', b'%', ..] => Some(heap::string('%')?),
            _ => None,
        };
        name = match filling {
            Some(filling) => heap::extend(path, filling.bytes()).map(|()| &name[2..])?,
            None => heap::push(path, *first).map(|()| after_first)?,
        };
    }
    Ok(())
}
