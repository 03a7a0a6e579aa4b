//! The owner's side of the table. It never relies on what the table holds.

use super::layout::{GENERATION_WORD, HEADER_LEN, Header, MAX_CAPACITY, Region, SLOT_LEN};
use crate::mapping::Mapping;
use crate::{Error, ErrorKind};
use mrcache::AddrRange;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

/// The bytes that peers read.
pub struct Table(Mapping);

impl Table {
    pub fn range(&self) -> AddrRange {
        self.0.range()
    }

    /// A read by the owner itself, of whole words.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        for (bytes, word) in into.as_chunks_mut().0.iter_mut().zip(&self.0.words()[offset / 8..]) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
    }

    fn write(&self, offset: usize, values: &[u64]) {
        for (value, word) in values.iter().zip(&self.0.words()[offset / 8..]) {
            word.store(value.to_le(), Relaxed);
        }
    }

    /// Writes one slot and the header, under an odd generation.
    fn update(&self, header: Header, index: u64, slot: [u64; 5]) {
        let mut words = header.encode();
        words[GENERATION_WORD] -= 1;
        self.write(GENERATION_WORD * 8, &[words[GENERATION_WORD]]);
        // A reader who sees any of the update then sees that the generation has moved, and so
        // does not take a torn table for a damaged one.
        fence(SeqCst);
        self.write(HEADER_LEN + index as usize * SLOT_LEN, &slot);
        self.write(0, &words);
        fence(SeqCst);
        self.write(GENERATION_WORD * 8, &[header.generation]);
        // The update is visible before the caller can announce it, or end the registration.
        fence(SeqCst);
    }
}

/// The attached regions, each with a `T` that keeps it valid.
pub struct Writer<T> {
    header: Header,
    by_start: BTreeMap<u64, Attached<T>>,
    /// The empty slots below `header.used`.
    holes: BTreeSet<u64>,
}

struct Attached<T> {
    region: Region,
    index: u64,
    checksum: u64,
    value: T,
}

impl<T> Writer<T> {
    pub fn new(id: u64, capacity: usize) -> Result<(Table, Self), Error> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            let message = format!("a capacity of {capacity} is not from 1 to {MAX_CAPACITY}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let table = Table(Mapping::new(HEADER_LEN + capacity * SLOT_LEN)?);
        let header = Header { capacity: capacity as u32, id, generation: 0, used: 0, digest: 0 };
        table.write(0, &header.encode());
        Ok((table, Self { header, by_start: BTreeMap::new(), holes: BTreeSet::new() }))
    }

    /// Whether the range may be inserted.
    pub fn admit(&self, start: u64, len: u64) -> Result<(), Error> {
        let refuse = |kind, why| Err(Error::new(kind, format!("{len} bytes at {start:#x} {why}")));
        let Some(end) = start.checked_add(len).filter(|_| len > 0) else {
            return refuse(ErrorKind::InvalidArgument, "are empty, or wrap around".into());
        };
        match self.by_start.range(..end).next_back() {
            Some((_, Attached { region, .. })) if region.end() > start => refuse(
                ErrorKind::Overlap,
                format!("overlap the {} bytes attached at {:#x}", region.len, region.start),
            ),
            _ if self.by_start.len() == self.header.capacity as usize => refuse(
                ErrorKind::TableFull,
                format!(
                    "do not fit in a table of {} regions; detach one, or raise the capacity",
                    self.header.capacity
                ),
            ),
            _ => Ok(()),
        }
    }

    /// Publishes a region that has just been admitted.
    pub fn insert(&mut self, table: &Table, region: Region, value: T) {
        let index = self.holes.pop_first().unwrap_or(self.header.used);
        let slot @ [.., checksum] = region.encode(self.header.id);
        self.by_start.insert(region.start, Attached { region, index, checksum, value });
        self.header.used = self.header.used.max(index + 1);
        self.header.digest = self.header.digest.wrapping_add(checksum);
        self.header.generation += 2;
        table.update(self.header, index, slot);
    }

    pub fn remove(&mut self, table: &Table, start: u64) -> Result<T, Error> {
        let Attached { index, checksum, value, .. } =
            self.by_start.remove(&start).ok_or_else(|| {
                let message = format!("no attached region starts at {start:#x}");
                Error::new(ErrorKind::NotAttached, message)
            })?;
        self.holes.insert(index);
        while self.header.used > 0 && self.holes.remove(&(self.header.used - 1)) {
            self.header.used -= 1;
        }
        self.header.digest = self.header.digest.wrapping_sub(checksum);
        self.header.generation += 2;
        table.update(self.header, index, [0; 5]);
        Ok(value)
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.by_start.into_values().map(|attached| attached.value)
    }
}
