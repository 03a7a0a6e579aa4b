//! A peer's side of the table. Any bytes at all may come.

use super::layout::{BadHeader, HEADER_LEN, Header, MAX_CAPACITY, Region, SLOT_LEN, Slot};
use crate::{Error, ErrorKind, Remote};
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::nap;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

/// An update takes far less time than this many reads, unless its thread has lost the CPU.
const EAGER_TRIES: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// Fills a buffer from an offset in the table.
type Read<'a> = dyn Fn(usize, &mut [u8]) -> Result<(), Error> + 'a;

/// One lookup's way to one table.
pub struct Lookup<'a> {
    read: &'a Read<'a>,
    id: u64,
    table_len: u64,
    timeout: Duration,
}

/// The regions of a table, by address.
pub struct Snapshot {
    /// `None` if the table changed under the read. Then the regions may overlap.
    header: Option<Header>,
    regions: Vec<Region>,
}

/// A header that has passed every check, with the bytes that it was read from.
#[derive(Clone, Copy)]
pub struct SoundHeader(Header, [u8; HEADER_LEN]);

impl<'a> Lookup<'a> {
    /// `id` and `table_len` are from the target's descriptor.
    pub fn new(read: &'a Read<'a>, id: u64, table_len: u64, timeout: Duration) -> Self {
        Self { read, id, table_len, timeout }
    }

    /// Reads the slots that a header counts.
    pub fn copy(&self, SoundHeader(header, header_bytes): SoundHeader) -> Result<Snapshot, Error> {
        let mut slots = heap::filled(0, header.used as usize * SLOT_LEN)?;
        if !slots.is_empty() {
            self.fetch(HEADER_LEN, &mut slots)?;
        }
        let copy = Snapshot::decode(header, &slots)?;
        if !copy.is_whole() && self.header_bytes()? == header_bytes {
            return Err(corrupt("its slots do not match its header"));
        }
        Ok(copy)
    }

    /// Reads the header, and tries again while the target is in the middle of an update.
    pub fn header(&self) -> Result<SoundHeader, Error> {
        let (mut previous, mut waiting_since) = (None, None);
        let (mut tries, mut pause) = (0, Duration::from_micros(10));
        loop {
            let bytes = self.header_bytes()?;
            match Header::decode(&bytes) {
                Ok(header) => return Ok(SoundHeader(self.check(header)?, bytes)),
                Err(BadHeader::NotATable) => return Err(corrupt("it does not start as one does")),
                Err(BadHeader::Newer(version)) => {
                    let message =
                        format_args!("its table has version {version}; this release reads 1");
                    return Err(Error::text(ErrorKind::NewerTable, message));
                }
                // A read that follows a torn one sees a later generation.
                Err(BadHeader::Checksum) if previous == Some(bytes) => {
                    return Err(corrupt("its header fails its checksum"));
                }
                Err(BadHeader::Checksum | BadHeader::Updating) => previous = Some(bytes),
            }
            if tries < EAGER_TRIES {
                tries += 1;
                continue;
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= self.timeout {
                let message = format_args!(
                    "its table stayed in mid-update for {:?}; it may have stopped or died",
                    self.timeout
                );
                return Err(Error::text(ErrorKind::Busy, message));
            }
            nap(pause.min(self.timeout - waited));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Keeps the reads that follow inside the table.
    fn check(&self, header: Header) -> Result<Header, Error> {
        let capacity = u64::from(header.capacity);
        let len = HEADER_LEN as u64 + capacity * SLOT_LEN as u64;
        if header.id != self.id {
            Err(corrupt("another window's table is in its place"))
        } else if len != self.table_len || header.used > capacity.min(MAX_CAPACITY as u64) {
            Err(corrupt("its header has impossible sizes"))
        } else {
            Ok(header)
        }
    }

    fn header_bytes(&self) -> Result<[u8; HEADER_LEN], Error> {
        let mut bytes = [0; HEADER_LEN];
        self.fetch(0, &mut bytes)?;
        Ok(bytes)
    }

    fn fetch(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        // Where this CPU does the reading, it must not run one read ahead of the one before.
        fence(SeqCst);
        (self.read)(offset, into)
    }
}

impl Snapshot {
    fn decode(header: Header, slots: &[u8]) -> Result<Self, NoMemory> {
        let mut regions = Vec::new();
        regions.try_reserve_exact(header.used as usize)?;
        let (mut digest, mut is_whole) = (0_u64, true);
        for slot in slots.as_chunks().0 {
            match Slot::decode(slot, header.id) {
                Slot::Empty => {}
                Slot::Broken => is_whole = false,
                Slot::Intact { region, checksum } => {
                    digest = digest.wrapping_add(checksum);
                    regions.push(region);
                }
            }
        }
        regions.sort_unstable_by_key(|region| region.start);
        is_whole &= digest == header.digest;
        is_whole &= regions.windows(2).all(|pair| pair[0].end() <= pair[1].start);
        Ok(Self { header: is_whole.then_some(header), regions })
    }

    /// Whether this is all of one generation, and so may serve later lookups.
    pub fn is_whole(&self) -> bool {
        self.header.is_some()
    }

    /// Whether this is a whole copy of the table as it is under `header`.
    pub fn is_of(&self, header: SoundHeader) -> bool {
        self.header == Some(header.0)
    }

    pub fn find(&self, addr: u64, len: u64) -> Result<Remote, Error> {
        let below = &self.regions[..self.regions.partition_point(|region| region.start <= addr)];
        let furthest = match self.is_whole() {
            true => below.last(),
            false => below.iter().max_by_key(|region| region.end()),
        };
        match furthest {
            Some(region) if addr.checked_add(len).is_some_and(|end| end <= region.end()) => {
                Ok(region.remote.plus(addr - region.start))
            }
            Some(region) if addr < region.end() => {
                let Region { start, len: size, .. } = region;
                let message = format_args!(
                    "{len} bytes at {addr:#x} run past the {size} bytes attached at {start:#x}; \
                     a range must lie in one region"
                );
                Err(Error::text(ErrorKind::OutOfRange, message))
            }
            _ => {
                Err(Error::text(ErrorKind::NotAttached, format_args!("{addr:#x} is not attached")))
            }
        }
    }
}

fn corrupt(why: &str) -> Error {
    Error::text(ErrorKind::CorruptTable, format_args!("its table is corrupt or gone: {why}"))
}
