//! Real pins, through io_uring: a buffer's first registration, and a loop that takes a new buffer
//! for each transfer. Every contender pins through the same two functions.

use crate::library::Library;
use anyhow::{Result, bail, ensure};
use mrcache::{
    Access, AcquireOptions, AddrRange, Cache, Config, Registrar, RegistrarError, Request,
};
use mrcache_alloc::Allocator;
use std::ffi::c_int;
use std::hint::black_box;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};
use std::{ptr, thread};
use uring_reg::{FixedBuffer, Uring};

const MIB: usize = 1 << 20;
/// The longest buffer that io_uring takes.
const PIECE: usize = 1 << 30;

static RING: LazyLock<Uring> = LazyLock::new(|| Uring::with_slots(1024).expect("io_uring"));
static PINNED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn pin(addr: usize, len: usize) -> usize {
    let pin_piece = |start: usize| {
        let piece = AddrRange::saturating(start, PIECE.min(addr + len - start));
        RING.register(&Request::new(piece, Access::LOCAL_WRITE)).expect("`ulimit -l` is too low")
    };
    let pieces: Vec<FixedBuffer> = (addr..addr + len).step_by(PIECE).map(pin_piece).collect();
    PINNED.fetch_add(1, SeqCst);
    Box::into_raw(Box::new(pieces)) as usize
}

/// # Safety
/// The key came from `pin`, and is not used again.
unsafe extern "C" fn unpin(key: usize) {
    // SAFETY: the caller's promise.
    let pieces = unsafe { Box::from_raw(key as *mut Vec<FixedBuffer>) };
    pieces.into_iter().for_each(|piece| RING.deregister(piece).expect("unpinning"));
    PINNED.fetch_sub(1, SeqCst);
}

struct Pins;

impl Registrar for Pins {
    type Key = usize;

    fn register(&self, request: &Request) -> Result<usize, RegistrarError> {
        Ok(pin(request.range().start(), request.range().len()))
    }

    fn deregister(&self, key: usize) -> Result<(), RegistrarError> {
        // SAFETY: the cache gives each key back once.
        unsafe { unpin(key) };
        Ok(())
    }
}

enum Contender {
    Bare,
    Rust(Arc<Cache<Pins>>),
    Library(Library),
}

impl Contender {
    fn open(name: &str, options: &str) -> Result<Self> {
        // As a NIC would be, it is opened first. A later one passes in C for a ring of the program's own.
        LazyLock::force(&RING);
        let contender = match name {
            "bare" => Self::Bare,
            "rust" => {
                Self::Rust(Cache::new(Pins, Config::default().with_options(options)?)?.into())
            }
            path => {
                type PinWith = extern "C" fn(
                    extern "C" fn(usize, usize) -> usize,
                    unsafe extern "C" fn(usize),
                );
                let library = Library::open(path, options, 0)?;
                // SAFETY: `pins.h` gives this type.
                let pin_with = unsafe { function::<PinWith>(path, "contender_pin_with") }?;
                pin_with(pin, unpin);
                Self::Library(library)
            }
        };
        // The registrar declares nothing, so mrcache first has to see it pin.
        contender.with_key(Block::malloc(40 * MIB)?.range(), || {})?;
        Ok(contender)
    }

    /// Runs `body` while the buffer is registered.
    fn with_key(&self, buffer: AddrRange, body: impl FnOnce()) -> Result<()> {
        let (addr, len) = (buffer.start(), buffer.len());
        match self {
            Self::Bare => {
                let key = pin(addr, len);
                body();
                // SAFETY: the key is new.
                unsafe { unpin(key) };
            }
            Self::Rust(cache) => {
                let _handle = cache.acquire_addr(addr, len, Access::LOCAL_WRITE)?;
                body();
            }
            Self::Library(library) => {
                let _handle = library.hold([(addr, len)], true)?;
                body();
            }
        }
        Ok(())
    }

    /// Has what was freed unpinned, so that no registration pays for the one before it.
    fn settle(&self) -> Result<()> {
        // UCX deregisters in its next miss.
        self.with_key(Block::private(4096)?.range(), || {})?;
        // This lets the processor's caches go as cold for one contender as for another.
        thread::sleep(Duration::from_millis(20));
        for _ in (0..2000).take_while(|_| PINNED.load(SeqCst) > 1) {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

/// # Safety
/// The function has that type, and its library is open for good.
unsafe fn function<F: Copy>(path: &str, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { Ok(*libloading::Library::new(path)?.get(name.as_bytes())?) }
}

/// Memory from `malloc`, or else a mapping.
struct Block(AddrRange, bool);

impl Block {
    fn malloc(len: usize) -> Result<Self> {
        // SAFETY: no preconditions.
        let addr = unsafe { libc::malloc(len) } as usize;
        ensure!(addr != 0, "no memory");
        Ok(Self(AddrRange::saturating(addr, len), true))
    }

    fn private(len: usize) -> Result<Self> {
        Self::map(len, libc::MAP_PRIVATE)
    }

    fn map(len: usize, sharing: libc::c_int) -> Result<Self> {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_ANONYMOUS | sharing);
        // SAFETY: the kernel chooses the address.
        let addr = unsafe { libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0) };
        ensure!(addr != libc::MAP_FAILED, "no memory");
        Ok(Self(AddrRange::saturating(addr as usize, len), false))
    }

    fn range(&self) -> AddrRange {
        self.0
    }

    fn fill(&self, len: usize) {
        // SAFETY: the bytes are ours.
        unsafe { black_box(self.0.start() as *mut u8).write_bytes(1, len.min(self.0.len())) };
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let addr = black_box(self.0.start() as *mut libc::c_void);
        // SAFETY: the memory is ours, and came from that call.
        unsafe { if self.1 { libc::free(addr) } else { _ = libc::munmap(addr, self.0.len()) } }
    }
}

/// The microseconds until a new buffer of `len` bytes has its key.
pub fn first(name: &str, options: &str, memory: &str, len: usize) -> Result<Vec<f64>> {
    // With a fixed threshold, `malloc` maps each of these buffers anew.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of malloc's.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10)
    };
    if memory == "contained" {
        testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
    } else if memory == "refused" {
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize) };
    } else if memory == "ringed" {
        let mut parameters = [0_u64; 15];
        // SAFETY: that is the size of `io_uring_params`.
        let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) };
        ensure!(ring >= 0, "no ring");
    }
    let (contender, mut best) = (Contender::open(name, options)?, f64::MAX);
    for _ in 0..(1024 * MIB / len).clamp(2, 8) {
        contender.settle()?;
        let block = match memory {
            "untouched" | "contained" | "refused" | "written" | "ringed" => Block::malloc(len)?,
            "shared" => Block::map(len, libc::MAP_SHARED)?,
            _ => bail!("there is no memory of the kind `{memory}`"),
        };
        block.fill(if matches!(memory, "written" | "ringed") { len } else { 0 });
        let start = Instant::now();
        contender.with_key(block.range(), || best = best.min(start.elapsed().as_secs_f64()))?;
    }
    Ok(vec![best * 1e6])
}

/// The microseconds for which a caller is held up who has a new buffer registered in the background.
/// A cache that cannot do that holds it up until the buffer has its key.
pub fn asking(name: &str, options: &str, len: usize) -> Result<Vec<f64>> {
    if options != "background" {
        return first(name, options, "untouched", len);
    }
    let (contender, mut best) = (Contender::open(name, "")?, Duration::MAX);
    for _ in 0..(1024 * MIB / len).clamp(2, 8) {
        contender.settle()?;
        let block = Block::private(len)?;
        let (addr, write) = (block.range().start(), Access::LOCAL_WRITE);
        if let Contender::Rust(cache) = &contender {
            let start = Instant::now();
            let mut future =
                cache.acquire_in_background(addr, len, write, AcquireOptions::new())?;
            best = best.min(start.elapsed());
            let mut context = Context::from_waker(Waker::noop());
            while Pin::new(&mut future).poll(&mut context)?.is_pending() {
                thread::sleep(Duration::from_micros(100));
            }
        } else {
            // SAFETY: `mrcache.c` gives these types.
            let (ask, wait) = unsafe {
                let ask = function::<extern "C" fn(usize, usize) -> usize>(name, "contender_ask")?;
                (ask, function::<extern "C" fn(usize) -> c_int>(name, "contender_await")?)
            };
            let start = Instant::now();
            let acquiring = ask(addr, len);
            best = best.min(start.elapsed());
            ensure!(wait(acquiring) == 0, "the registration failed");
        }
    }
    Ok(vec![best.as_secs_f64() * 1e6])
}

/// One round of allocating `len` bytes, filling them, getting their key and freeing them. The
/// figures are microseconds for that, or else nanoseconds where only one byte is written.
pub fn new_buffers(name: &str, options: &str, len: usize, fills: bool) -> Result<Vec<f64>> {
    let has_allocator = options == "allocator";
    let contender = Contender::open(name, if has_allocator { "" } else { options })?;
    let (written, count) = if fills { (len, (256 * MIB / len).max(1)) } else { (1, 200_000) };
    let allocator = match &contender {
        Contender::Rust(cache) if has_allocator => {
            Some(Allocator::new(cache.clone(), Access::LOCAL_WRITE))
        }
        _ => None,
    };
    let rounds = || match (&contender, &allocator) {
        (Contender::Library(_), _) => {
            let which =
                if has_allocator { "contender_allocated_buffers" } else { "contender_new_buffers" };
            // SAFETY: `pins.h` gives this type.
            let rounds =
                unsafe { function::<extern "C" fn(usize, usize, usize) -> usize>(name, which) }?;
            ensure!(rounds(count, len, written) == count, "a buffer had no key");
            Ok(())
        }
        (_, Some(allocator)) => (0..count).try_for_each(|_| {
            let mut buffer = allocator.alloc(len)?;
            black_box(&mut buffer[..written]).fill(1);
            black_box(*buffer.key());
            Ok(())
        }),
        (_, None) => (0..count).try_for_each(|_| {
            let block = Block::malloc(len)?;
            block.fill(written);
            contender.with_key(block.range(), || {})
        }),
    };
    let mut best = f64::MAX;
    for _ in 0..(1024 * MIB / len).clamp(2, 4) {
        contender.settle()?;
        best = best.min(crate::time(count, rounds)?);
    }
    Ok(vec![if fills { best / 1e3 } else { best }])
}
