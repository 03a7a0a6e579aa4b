//! Mapping a part again from its file, as private mappings and hugetlb pages need.
//!
//! The file is reached by its path, or through a descriptor that the program has. No descriptor is
//! kept: the second mapping itself keeps the file.

use crate::Obstacle;
use crate::area::{Area, Placed};
use crate::part::Part;
use crate::sys;
use mrcache_process::{RawFile, for_each_descriptor, status_of};
use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::{SystemTime, UNIX_EPOCH};

/// `None` means that this way does not lead to the file.
type Attempt = Option<Result<Placed, Obstacle>>;

/// Maps the [aligned](Part::aligned) range of `part`.
pub(crate) fn map(part: &Part) -> Result<Placed, Obstacle> {
    /// A search takes as long as the program has descriptors. So one that has failed is not made
    /// again within the same second.
    static FAILED: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let file = hasher.hash_one((part.device, part.inode, part.first.start(), &part.name));
    let second = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (failed, mark) = (&FAILED[file as usize % FAILED.len()], file ^ second);

    let search = || match part.name.is_deleted() {
        true => among_descriptors(part).or_else(|| by_path(part)),
        false => by_path(part).or_else(|| among_descriptors(part)),
    };
    let attempt = near_latest_descriptor(part);
    attempt.or_else(|| (failed.load(Relaxed) != mark).then(search)?).unwrap_or_else(|| {
        failed.store(mark, Relaxed);
        Err(Obstacle::NoDescriptor)
    })
}

/// The program's descriptor that was last of use.
static LATEST: AtomicI32 = AtomicI32::new(-1);

/// Most programs go on with the same file, or with the one that they opened next.
fn near_latest_descriptor(part: &Part) -> Attempt {
    let latest = Some(LATEST.load(Relaxed)).filter(|&fd| fd >= 0)?;
    from_programs(part, latest).or_else(|| from_programs(part, latest + 1))
}

fn among_descriptors(part: &Part) -> Attempt {
    let mut attempt = None;
    _ = for_each_descriptor(|fd, name| {
        // Either name may have been cut short.
        if name.iter().zip(part.name.path().to_bytes()).all(|(a, b)| a == b) {
            attempt = from_programs(part, fd);
        }
        if attempt.is_some() { Break(()) } else { Continue(()) }
    });
    attempt
}

fn from_programs(part: &Part, fd: RawFd) -> Attempt {
    from_descriptor(part, fd).inspect(|_| LATEST.store(fd, Relaxed))
}

fn by_path(part: &Part) -> Attempt {
    let mut attempt = None;
    let mut open = || {
        let (mut link, mut target) = ([0; 64], [0; libc::PATH_MAX as usize]);
        let (start, end) = (part.first.start(), part.first.end());
        _ = write!(&mut link[..], "/proc/self/map_files/{start:x}-{end:x}");
        let link = CStr::from_bytes_until_nul(&link).unwrap_or_default();
        // Anyone may read that link, which has the whole path. Only the privileged may follow it.
        let path = sys::read_link(link, &mut target).unwrap_or(part.name.path());
        attempt = from_path(part, path).or_else(|| from_path(part, link));
    };
    match sys::with_own_descriptors(&mut open) {
        Ok(()) => attempt,
        Err(error) if mrcache_process::is_loader_busy(&error) => {
            among_descriptors(part).or(Some(Err(Obstacle::LoaderIsBusy)))
        }
        Err(_) => among_descriptors(part).or(Some(Err(Obstacle::Refused))),
    }
}

fn from_path(part: &Part, path: &CStr) -> Attempt {
    // Something else may have taken the path, and opening a device or a pipe has effects.
    status_if_like(part, RawFile::open_with(path, libc::O_PATH).ok()?.descriptor())?;
    let file = RawFile::open_with(path, libc::O_RDONLY | libc::O_NONBLOCK | libc::O_NOCTTY).ok()?;
    from_descriptor(part, file.descriptor())
}

fn status_if_like(part: &Part, fd: RawFd) -> Option<libc::stat> {
    let is_regular = |status: &libc::stat| status.st_mode & libc::S_IFMT == libc::S_IFREG;
    status_of(fd).ok().filter(|status| is_regular(status) && status.st_ino == part.inode)
}

fn from_descriptor(part: &Part, fd: RawFd) -> Attempt {
    let status = status_if_like(part, fd)?;
    let range = part.aligned(status.st_blksize as usize);
    let has_holes = status.st_blocks * 512 < status.st_size;
    if !part.is_shared && has_holes && status.st_dev == part.device && sys::is_on_hugetlbfs(fd) {
        return Some(Err(Obstacle::PrivateHugePages));
    }
    let area = match Area::of_file(fd, part.offset_of(range.start()), range.len(), part.is_shared) {
        Ok(area) => area,
        Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {
            return Some(Err(Obstacle::Refused));
        }
        Err(_) => return None,
    };
    // The program may have reused the number meanwhile. And btrfs and overlayfs give `fstat` another
    // device than the list of mappings, so there only the list can tell.
    let is_same = status_if_like(part, fd).is_some_and(|status| status.st_dev == part.device);
    (is_same || part.is_listed_for(&area)).then_some(Ok((area, range.start())))
}
