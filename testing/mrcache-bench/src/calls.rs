//! Each public way to get a hit. `contenders/calls.h` has the same loops in C.

use crate::best;
use crate::contender::{Contender, Counting};
use crate::hits::{PASSES, REQUESTS};
use crate::library::Request;
use anyhow::{Result, ensure};
use mrcache::{Access, AcquireOptions, Cache, Error, Handle, MemoryKind};
use std::slice;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use testkit::{Pages, page_size};

/// Each request is for a whole buffer, which neither starts nor ends with a page.
const LEN: u32 = 60_000;
const STRIDE: usize = 68 << 10;
/// A request picks at random among this many tags, or between two sets of rights.
const CHOICES: u32 = 4;
const WRITE: Access = Access::LOCAL_WRITE;

/// Makes the requests, and returns the sum of their keys.
type Loop<'a> = Box<dyn Fn(&[Request]) -> usize + Sync + 'a>;

/// The time of a hit among `count` buffers, while the other `threads` hit the same ones.
/// There is no figure if the interface lacks the way.
pub fn run(contender: &Contender, way: &str, count: usize, threads: usize) -> Result<Vec<f64>> {
    let memory = Pages::new((count * STRIDE).div_ceil(page_size()));
    let (Some(plain), Some(calls)) = (loop_of(contender, "plain")?, loop_of(contender, way)?)
    else {
        return Ok(Vec::new());
    };
    let request =
        |index, place| Request { addr: memory.addr + 64 + index * STRIDE, len: LEN, place };
    let all: Vec<Request> =
        (0..count).flat_map(|index| (0..CHOICES).map(move |place| request(index, place))).collect();
    ensure!(plain(&all) == all.len() && calls(&all) == all.len(), "a request failed");

    let mut rng = fastrand::Rng::with_seed(1);
    let requests: Vec<Request> =
        (0..REQUESTS).map(|_| request(rng.usize(..count), rng.u32(..CHOICES))).collect();
    let pass = || {
        ensure!(calls(&requests) == REQUESTS, "a request failed");
        Ok(())
    };
    let (together, finished) = (Barrier::new(threads), AtomicBool::new(false));
    let keep_company = || {
        together.wait();
        while !finished.load(Relaxed) {
            if pass().is_err() {
                break;
            }
        }
    };
    contender.expect_misses(0, || {
        std::thread::scope(|scope| {
            (1..threads).for_each(|_| _ = scope.spawn(keep_company));
            together.wait();
            // The best pass of two threads would be one that the other has slept through.
            let figure = match threads {
                1 => best(PASSES, REQUESTS, pass),
                _ => crate::time(PASSES * REQUESTS, || (0..PASSES).try_for_each(|_| pass())),
            };
            finished.store(true, Relaxed);
            Ok(vec![figure?])
        })
    })
}

fn loop_of<'a>(contender: &'a Contender, way: &str) -> Result<Option<Loop<'a>>> {
    if let Some(cache) = contender.cache() {
        return Ok(in_rust(cache, way));
    }
    let calls = contender.library()?.calls(way)?;
    // SAFETY: the pointer and the count are a slice's.
    Ok(calls.map(|calls| Box::new(move |all: &[_]| unsafe { calls(all.as_ptr(), all.len()) }) as _))
}

fn in_rust<'a>(cache: &'a Cache<Counting>, way: &str) -> Option<Loop<'a>> {
    fn each<'a>(
        acquire: impl Fn(usize, usize, u32) -> Result<Handle<Counting>, Error> + Sync + 'a,
    ) -> Loop<'a> {
        let key =
            move |it: &Request| acquire(it.addr, it.len as usize, it.place).map(|it| *it.key());
        Box::new(move |all| all.iter().map(|it| key(it).unwrap_or(0)).sum())
    }
    let options = AcquireOptions::new();
    let with = move |addr, len, options| cache.acquire_with(addr, len, WRITE, options);
    Some(match way {
        "plain" => each(move |addr, len, _| cache.acquire_addr(addr, len, WRITE)),
        "kind" => each(move |addr, len, _| with(addr, len, options.kind(MemoryKind::Host))),
        "argument" => each(move |addr, len, _| with(addr, len, options.argument(addr))),
        "find" => each(move |addr, len, _| {
            cache.find(addr, len, WRITE, options).map(|found| found.expect("it is cached"))
        }),
        "tags" => each(move |addr, len, place| with(addr, len, options.tag(1 + u64::from(place)))),
        "rights" => each(move |addr, len, place| {
            let rights = [Access::REMOTE_WRITE, Access::REMOTE_READ];
            cache.acquire_addr(addr, len, rights[place as usize % 2])
        }),
        "canonical" => {
            each(move |addr, len, _| with(addr, len, options.argument(addr)).map(Handle::canonical))
        }
        "clone" => each(move |addr, len, _| Ok(cache.acquire_addr(addr, len, WRITE)?.clone())),
        "owned" => Box::new(move |all| all.iter().map(|it| owned_key(cache, it)).sum()),
        _ => return None,
    })
}

fn owned_key(cache: &Cache<Counting>, request: &Request) -> usize {
    // SAFETY: the bytes are mapped while the slice lives, and nothing writes to them.
    let buffer: &[u8] = unsafe { slice::from_raw_parts(request.addr as _, request.len as usize) };
    let Ok(owned) = cache.acquire_owned(buffer, Access::LOCAL_READ) else { return 0 };
    let key = *owned.key();
    owned.into_buffer();
    key
}
