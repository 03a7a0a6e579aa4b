//! Hits as a transport makes them: on whole buffers of many sizes, with requests in flight.

use crate::best;
use crate::contender::Contender;
use crate::hits::{PASSES, REQUESTS};
use crate::library::Request;
use anyhow::Result;
use std::ops::RangeInclusive;
use std::thread;
use testkit::{Pages, page_size};

pub const LARGE: RangeInclusive<usize> = 16 << 10..=1 << 20;
pub const SMALL: RangeInclusive<usize> = 256..=4 << 10;
const BUFFERS: usize = 1000;
/// Sizes are multiples of this, as with `malloc`.
const UNIT: usize = 16;

/// Caches buffers of random sizes that lie back to back, and returns random requests for them.
fn requests(contender: &Contender, sizes: RangeInclusive<usize>) -> Result<(Pages, Vec<Request>)> {
    let (memory, mut rng) =
        (Pages::new(BUFFERS * sizes.end() / page_size() + 1), fastrand::Rng::with_seed(1));
    let mut end = memory.addr + UNIT;
    let mut next = || {
        let len = rng.usize(sizes.clone()) / UNIT * UNIT;
        end += len;
        (end - len, len)
    };
    let buffers: Vec<(usize, usize)> = (0..BUFFERS).map(|_| next()).collect();
    buffers.iter().try_for_each(|&(addr, len)| contender.use_all(&[addr], len))?;
    let request = |(addr, len): (usize, usize)| Request { addr, len: len as u32, place: 0 };
    Ok((memory, (0..REQUESTS).map(|_| request(buffers[rng.usize(..BUFFERS)])).collect()))
}

/// The time of a hit while `in_flight` requests are held, which complete `in_order` or at random.
pub fn packed(
    contender: &Contender,
    sizes: RangeInclusive<usize>,
    in_flight: usize,
    in_order: bool,
) -> Result<Vec<f64>> {
    let ((_memory, mut requests), mut rng) =
        (requests(contender, sizes)?, fastrand::Rng::with_seed(2));
    for (index, request) in requests.iter_mut().enumerate() {
        request.place = if in_order { index % in_flight } else { rng.usize(..in_flight) } as u32;
    }
    contender.expect_misses(0, || {
        let first = requests[..in_flight].iter().map(|it| (it.addr, it.len as usize));
        let mut handles = contender.library()?.hold(first, true)?;
        // SAFETY: each place is less than `in_flight`.
        Ok(vec![best(PASSES, REQUESTS, || unsafe { handles.fly(&requests) })?])
    })
}

/// The time of a hit whose handle another thread releases.
pub fn with_a_progress_thread(contender: &Contender) -> Result<Vec<f64>> {
    let ((_memory, requests), library) = (requests(contender, LARGE)?, contender.library()?);
    contender.expect_misses(0, || {
        thread::scope(|scope| {
            scope.spawn(|| library.complete(PASSES * REQUESTS));
            // Every pass is made, even after a failure, so that the other thread ends.
            let times: Vec<Result<f64>> =
                (0..PASSES).map(|_| best(1, REQUESTS, || library.post(&requests))).collect();
            Ok(vec![
                times.into_iter().try_fold(f64::MAX, |least, time| anyhow::Ok(least.min(time?)))?,
            ])
        })
    })
}
