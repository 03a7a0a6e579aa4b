//! What the default settings cost for never being stale: reading the program's code, and checking
//! a mapped file.

use crate::contender::Contender;
use crate::{REQUEST, best, time};
use anyhow::{Context, Result, ensure};
use mrcache_process::for_each_mapping;
use std::fs::{self, File};
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use testkit::{Pages, cc, scratch_dir};

/// Loads `mebibytes` of code, and then has `open` open a cache. The figures are the time that took,
/// the time from then until a buffer is cached, and the longest request meanwhile.
pub fn start_beside_code(
    mebibytes: usize,
    open: impl FnOnce() -> Result<Contender>,
) -> Result<Vec<f64>> {
    if mebibytes > 0 {
        load_code(mebibytes << 20)?;
    }
    let (contender, buffer) = (open()?, Pages::new(1));
    let (opened, mut longest) = (Instant::now(), 0.0_f64);
    loop {
        let waited = opened.elapsed();
        let request = || time(1, || contender.use_all(&[buffer.addr], REQUEST));
        let mut taken = 0.0;
        if contender.expect_misses(0, || request().map(|time| taken = time)).is_ok() {
            return Ok(vec![contender.start_up, waited.as_nanos() as f64, longest]);
        }
        longest = longest.max(taken);
        ensure!(waited < Duration::from_secs(60), "the buffer is not cached after a minute");
    }
}

/// Loads a library whose code is that of libm, over and over. It is built on first use.
fn load_code(len: usize) -> Result<()> {
    let dir = scratch_dir("bench-code");
    let library = dir.join(format!("lib{len}.so"));
    if !library.exists() {
        // SAFETY: libm's constructors may run at any time.
        let _libm = unsafe { libloading::Library::new("libm.so.6") }?;
        let mut found = None;
        for_each_mapping(|it| {
            let is_it = it.executable && it.name.ends_with(b"/libm.so.6");
            found = is_it.then_some(it.range);
            if is_it { Break(()) } else { Continue(()) }
        })?;
        let code = found.context("libm's code is not mapped")?;
        // SAFETY: the mapping is readable, and stays while the library is open.
        let code = unsafe { std::slice::from_raw_parts(code.start() as *const u8, code.len()) };
        fs::write(dir.join("code"), code)?;
        let times = len.div_ceil(code.len());
        fs::write(dir.join("code.s"), format!(".rept {times}\n.incbin \"code\"\n.endr\n"))?;
        let link = ["-shared", "-Wl,-z,noexecstack", "code.s", "-o", "new.so"];
        ensure!(cc().current_dir(&dir).args(link).status()?.success(), "the library does not link");
        fs::rename(dir.join("new.so"), &library)?;
    }
    // SAFETY: the library has no constructor, and none of its code is run.
    std::mem::forget(unsafe { libloading::Library::new(library) }?);
    Ok(())
}

/// Hits on a shared mapping of a file in memory.
pub fn hit_on_file(contender: &Contender) -> Result<Vec<f64>> {
    let path = format!("/dev/shm/mrcache-bench-{}", std::process::id());
    let file = File::options().read(true).write(true).create_new(true).open(&path)?;
    fs::remove_file(path)?;
    file.set_len(REQUEST as u64)?;
    let (pages, rights) = (Pages::new(1), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
    // SAFETY: it replaces a page of our own.
    let mapped =
        unsafe { libc::mmap(pages.addr as _, REQUEST, rights, flags, file.as_raw_fd(), 0) };
    ensure!(mapped != libc::MAP_FAILED, "the file cannot be mapped");
    let requests = [pages.addr; 1000];
    let hits = || best(50, requests.len(), || contender.use_all(&requests, REQUEST));
    contender.expect_misses(1, || Ok(vec![hits()?]))
}
