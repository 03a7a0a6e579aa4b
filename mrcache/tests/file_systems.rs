//! Mapped files on real file systems stay fresh for an ordinary user, whatever another process does.
//!
//! Each test mounts an image in a namespace of its own, which takes root, and then drops its privileges.
//! The kernel grants no lasting pin for writing on such files, so a pipe holds the page instead.
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own files")]

use mrcache::{Access, AddrRange, Cache, Config, Registrar, RegistrarError, Request};
use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::Command;
use testkit::page_size;

const LEN: usize = 2 << 20;
const FOLDER: &str = "/mnt";

/// Keeps the first page of each registration.
struct Piping;

impl Registrar for Piping {
    type Key = PipeReader;

    fn register(&self, request: &Request) -> Result<PipeReader, RegistrarError> {
        Ok(pin(request.range().start()))
    }

    fn deregister(&self, _: PipeReader) -> Result<(), RegistrarError> {
        Ok(())
    }
}

fn pin(addr: usize) -> PipeReader {
    let (reader, writer) = io::pipe().unwrap();
    let byte = libc::iovec { iov_base: addr as _, iov_len: 1 };
    assert_eq!(unsafe { libc::vmsplice(writer.as_raw_fd(), &byte, 1, 0) }, 1);
    reader
}

/// What a device would read through the pin.
fn read_through(pin: &PipeReader) -> u8 {
    let ((mut reader, writer), mut byte) = (io::pipe().unwrap(), [0]);
    assert_eq!(unsafe { libc::tee(pin.as_raw_fd(), writer.as_raw_fd(), 1, 0) }, 1);
    reader.read_exact(&mut byte).unwrap();
    byte[0]
}

/// A way to take a file's pages from under its mappings. The file keeps its length.
type Change = fn(&File);

fn allocate(file: &File, mode: i32) {
    let status = unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, LEN as _) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
}

fn truncate(file: &File) {
    file.set_len(0).and_then(|()| file.set_len(LEN as u64)).unwrap();
}

fn punch(file: &File) {
    allocate(file, libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE);
}

fn zero(file: &File) {
    allocate(file, libc::FALLOC_FL_ZERO_RANGE);
}

fn write_directly(file: &File) {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let direct = File::options().write(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    let zeroes = testkit::Pages::new(LEN / page_size());
    let bytes = unsafe { std::slice::from_raw_parts(zeroes.addr as *const u8, LEN) };
    direct.write_all_at(bytes, 0).unwrap();
}

/// It leaves the contents as they are, and the file's times too.
fn deduplicate(file: &File) {
    const FIDEDUPERANGE: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0x94, 54);
    let twin = new_file("twin");
    // `struct file_dedupe_range`, with one destination.
    let mut request = [0, LEN as u64, 1, file.as_raw_fd() as u64, 0, 0, 0];
    assert_eq!(unsafe { libc::ioctl(twin.as_raw_fd(), FIDEDUPERANGE, &raw mut request) }, 0);
    assert_eq!(request[5..], [LEN as u64, 0]);
}

fn new_file(name: &str) -> File {
    let path = format!("{FOLDER}/{name}");
    _ = fs::remove_file(&path);
    let file = File::options().read(true).write(true).create_new(true).open(path).unwrap();
    file.write_all_at(&vec![1; LEN], 0).and_then(|()| file.sync_all()).unwrap();
    file
}

/// Sends the last page of a mapping before `change`, perhaps during it, and afterwards.
fn assert_fresh(cache: &Cache<Piping>, change: Change, sharing: i32, races: bool) {
    let file = new_file("mapped");
    let start = unsafe { libc::mmap(0 as _, LEN, libc::PROT_READ, sharing, file.as_raw_fd(), 0) };
    let last = AddrRange::saturating(start as usize + LEN - page_size(), page_size());
    let send = || {
        let handle = cache.acquire_addr(last.start(), last.len(), Access::LOCAL_READ).unwrap();
        (read_through(handle.key()), handle.uncached())
    };
    let (old_page, hits) = (pin(last.start()), cache.counters().hits);
    assert_eq!([send(), send()], [(1, None); 2]);
    assert_eq!(cache.counters().hits, hits + 1);

    std::thread::scope(|scope| {
        let other_process = scope.spawn(|| testkit::in_fork(|| change(&file)));
        while races && !other_process.is_finished() {
            send();
        }
    });
    file.write_all_at(&[2], (LEN - page_size()) as u64).unwrap();
    assert_eq!(read_through(&old_page), 1, "the change has left the page in place");
    assert_eq!(send(), (2, None));
    assert_eq!(unsafe { libc::munmap(start, LEN) }, 0);
}

/// `mount` is a script that mounts a file system on `$1`, where it may keep its own files first.
fn try_on(mount: &str, changes: &[Change]) {
    if unsafe { libc::geteuid() } != 0 {
        return testkit::skip("only root can mount the file system");
    }
    testkit::isolated(|| {
        if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
            return testkit::skip("it may not have a namespace of mounts");
        }
        let script = format!("mount --make-rprivate /; mount -t tmpfs none $1; cd $1; {mount}");
        let script = script + "; chmod 777 $1";
        let mounting = Command::new("sh").args(["-ec", &script, "sh", FOLDER]).output().unwrap();
        if !mounting.status.success() {
            return testkit::skip(String::from_utf8_lossy(&mounting.stderr).trim());
        }
        testkit::drop_privileges(8 << 20);
        let cache = Cache::new(Piping, Config::default().with_options("fork=keep").unwrap());
        let cache = cache.unwrap();
        for &change in changes {
            for sharing in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
                // A request for a page beyond the end of a file would fail.
                let races = if std::ptr::fn_addr_eq(change, truncate as Change) { 0 } else { 3 };
                (0..=races).for_each(|round| assert_fresh(&cache, change, sharing, round > 0));
            }
        }
    });
}

fn image(size: &str, make: &str) -> String {
    format!("truncate -s {size} image; {make} -q image; mount -o loop image $1")
}

#[test]
fn ext4() {
    try_on(&image("32M", "mkfs.ext4 -b 4096"), &[truncate, punch, zero, write_directly]);
}

/// Its inodes have room for whole seconds only.
#[test]
fn ext3() {
    try_on(&image("32M", "mkfs.ext3 -b 4096 -I 128"), &[truncate, punch, write_directly]);
}

#[test]
fn xfs() {
    let changes = [truncate, punch, zero, write_directly, deduplicate];
    try_on(&image("300M", "mkfs.xfs -m reflink=1"), &changes);
}

/// The list of mappings gives its files another device than `fstat` does.
#[test]
fn btrfs() {
    try_on(&image("128M", "mkfs.btrfs"), &[truncate, punch]);
}

#[test]
fn overlayfs() {
    let mount = "mkdir a b c; mount -t overlay -o lowerdir=a,upperdir=b,workdir=c none $1";
    try_on(mount, &[truncate, punch]);
}
