//! Looking for the rings of io_uring whose making the hooks have not heard.
//!
//! Most have a descriptor or a mapping. One that has neither shows when it is first entered, or
//! else has a thread of the kernel's that polls it.

use crate::hook::verdict;
use crate::refusal::failed;
use crate::sys::file::File;
use monitor_core::{Refusal, Unheard};
use mrcache_process::has_advising_ring;
use std::ffi::CStr;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static IS_WANTED: AtomicBool = AtomicBool::new(true);

/// Makes the next [`look`] a real one, because code has run unpatched.
pub(super) fn may_have_missed_one() {
    IS_WANTED.store(true, SeqCst);
}

pub(super) fn is_wanted() -> bool {
    IS_WANTED.load(SeqCst) && verdict::is_worse(Unheard::Discards)
}

/// Returns `false` if the look `is_bounded`, and there are too many descriptors for that.
/// It opens no file before it has called `prepare`.
pub(super) fn look(is_bounded: bool, prepare: fn()) -> Result<bool, Refusal> {
    if !is_wanted() {
        return Ok(true);
    }
    let cannot = |error| failed("cannot look for rings of io_uring", &error);
    let most = if is_bounded { 4096 } else { usize::MAX };
    let Some(has_ring) = has_advising_ring(most, prepare).map_err(cannot)? else {
        return Ok(false);
    };
    if has_ring || has_polling_thread().map_err(cannot)? {
        verdict::on_ring();
    }
    IS_WANTED.store(false, SeqCst);
    Ok(true)
}

fn has_polling_thread() -> io::Result<bool> {
    let is_polling = |id: &CStr| {
        let (mut path, mut name) = ([0; 64], [0; 8]);
        let mut rest = &mut path[..];
        write!(rest, "/proc/self/task/{}/comm", id.to_str().ok()?).ok()?;
        let unused = rest.len();
        File::open(&path[..path.len() - unused]).ok()?.read_at(0, &mut name).ok()?;
        Some(&name == b"iou-sqp-")
    };
    // SAFETY: each entry is read before the next, and the folder is closed after the last.
    unsafe {
        let folder = libc::opendir(c"/proc/self/task".as_ptr());
        if folder.is_null() {
            return Err(io::Error::last_os_error());
        }
        let found = std::iter::from_fn(|| libc::readdir(folder).as_ref())
            .any(|entry| is_polling(CStr::from_ptr(entry.d_name.as_ptr())) == Some(true));
        libc::closedir(folder);
        Ok(found)
    }
}
