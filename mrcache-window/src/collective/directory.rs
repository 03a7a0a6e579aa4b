//! One descriptor for each rank, and the collective call that exchanges them.

use super::agree::{Subject, vote};
use crate::error::catch;
use crate::{Error, ErrorKind, Group, Remote};
use mrcache_process::heap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};
use xxhash_rust::xxh64::xxh64;

/// What a rank tells the others: where its memory, or its table, is.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub base: Remote,
    pub len: u64,
    pub id: u64,
}

const DESCRIPTOR_LEN: usize = 32;

/// Every rank's descriptor, as it arrived.
pub(crate) struct Directory {
    bytes: Vec<u8>,
    rank: usize,
}

impl Directory {
    /// Prepares locally, votes, and gathers. All that can fail locally comes before the vote.
    pub fn exchange<T>(
        group: &dyn Group,
        subject: Subject,
        prepare: impl FnOnce() -> Result<(T, Descriptor), Error>,
    ) -> Result<(T, Self), Error> {
        let (rank, size) = (group.rank(), group.size());
        let prepared = catch(|| {
            check_rank(rank, size)?;
            let len = size.saturating_mul(DESCRIPTOR_LEN);
            Ok((heap::filled(0, len)?, prepare()?))
        });
        let (mut bytes, (value, mine)) = vote(group, subject, 0, prepared)?;
        let mine = [mine.base.addr(), mine.base.key(), mine.len, mine.id].map(u64::to_le_bytes);
        group
            .gather(mine.as_flattened(), &mut bytes)
            .map_err(|cause| cause.within(ErrorKind::Group, "the group's gather failed"))?;
        Ok((value, Self { bytes, rank }))
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.bytes.len() / DESCRIPTOR_LEN
    }

    pub fn get(&self, rank: usize) -> Result<Descriptor, Error> {
        check_rank(rank, self.size())?;
        let words = self.bytes[rank * DESCRIPTOR_LEN..].as_chunks().0;
        let [addr, key, len, id] = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        Ok(Descriptor { base: Remote::new(addr, key), len, id })
    }

    /// A number that is the same on all ranks, and different for each window.
    pub fn window_id(&self) -> u64 {
        self.get(0).map_or(0, |first| first.id)
    }
}

fn check_rank(rank: usize, size: usize) -> Result<(), Error> {
    if rank < size {
        return Ok(());
    }
    let message = format_args!("there is no rank {rank} in a group of {size}");
    Err(Error::text(ErrorKind::BadArgument, message))
}

/// A number that no other window has, here or in another process.
pub(crate) fn fresh_id() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let words = [now as u64, std::process::id().into(), COUNT.fetch_add(1, Relaxed)];
    xxh64(words.map(u64::to_le_bytes).as_flattened(), 0)
}
