//! The owner's side of the table. It never relies on what the table holds.

use super::layout::{GENERATION_WORD, HEADER_LEN, Header, MAX_CAPACITY, Region, SLOT_LEN};
use crate::memory::mapping::map;
use crate::{Error, ErrorKind};
use mrcache::AddrRange;
use mrcache_process::Pages;
use mrcache_process::heap::NoMemory;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

/// The bytes that peers read.
pub struct Table(Pages);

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
    fn update(&self, header: Header, index: u32, slot: [u64; 5]) {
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

/// The attached regions, each with a `T` that keeps it valid. Only `admit` allocates.
pub struct Writer<T> {
    header: Header,
    /// As in the table, up to `header.used`.
    slots: Vec<Option<Attached<T>>>,
    /// The full slots, by address. Addresses mostly rise or fall, and both ends are cheap.
    by_start: VecDeque<u32>,
    /// The empty slots below `header.used`, and some that were until it shrank.
    holes: BinaryHeap<Reverse<u32>>,
}

struct Attached<T> {
    region: Region,
    checksum: u64,
    value: T,
}

impl<T> Writer<T> {
    pub fn new(id: u64, capacity: usize) -> Result<(Table, Self), Error> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            let message = format_args!("a capacity of {capacity} is not from 1 to {MAX_CAPACITY}");
            return Err(Error::text(ErrorKind::BadArgument, message));
        }
        let table = Table(map(HEADER_LEN + capacity * SLOT_LEN)?);
        let header = Header { capacity: capacity as u32, id, generation: 0, used: 0, digest: 0 };
        table.write(0, &header.encode());
        let (slots, by_start, holes) = Default::default();
        Ok((table, Self { header, slots, by_start, holes }))
    }

    fn region(&self, index: u32) -> Option<Region> {
        Some(self.slots[index as usize].as_ref()?.region)
    }

    /// How many regions start below `addr`.
    fn count_below(&self, addr: u64) -> usize {
        self.by_start.partition_point(|&index| self.region(index).is_some_and(|it| it.start < addr))
    }

    /// Checks that the range may be inserted, and makes room for that and for its removal.
    pub fn admit(&mut self, start: u64, len: u64) -> Result<(), Error> {
        let refuse = |kind, why: fmt::Arguments| {
            Err(Error::text(kind, format_args!("{len} bytes at {start:#x} {why}")))
        };
        let Some(end) = start.checked_add(len).filter(|_| len > 0) else {
            return refuse(ErrorKind::BadArgument, format_args!("are empty, or wrap around"));
        };
        let last = self.count_below(end).checked_sub(1);
        match last.and_then(|last| self.region(self.by_start[last])) {
            Some(region) if region.end() > start => refuse(
                ErrorKind::Overlap,
                format_args!("overlap the {} bytes attached at {:#x}", region.len, region.start),
            ),
            _ if self.by_start.len() == self.header.capacity as usize => refuse(
                ErrorKind::TableFull,
                format_args!(
                    "do not fit in a table of {} regions; detach one, or raise the capacity",
                    self.header.capacity
                ),
            ),
            _ => Ok(self.make_room()?),
        }
    }

    fn make_room(&mut self) -> Result<(), NoMemory> {
        self.slots.try_reserve(1)?;
        self.by_start.try_reserve(1)?;
        // Each region may leave a hole.
        Ok(self.holes.try_reserve(self.by_start.len() + 1)?)
    }

    /// Publishes a region that has just been admitted.
    pub fn insert(&mut self, table: &Table, region: Region, value: T) {
        let used = self.slots.len() as u32;
        let index = self.holes.pop().map_or(used, |Reverse(lowest)| lowest.min(used));
        if index == used {
            self.holes.clear();
            self.slots.push(None);
        }
        let slot @ [.., checksum] = region.encode(self.header.id);
        self.by_start.insert(self.count_below(region.start), index);
        self.slots[index as usize] = Some(Attached { region, checksum, value });
        self.header.digest = self.header.digest.wrapping_add(checksum);
        self.publish(table, index, slot);
    }

    pub fn remove(&mut self, table: &Table, start: u64) -> Result<T, Error> {
        let position = self.count_below(start);
        let found = self.by_start.get(position).and_then(|&index| {
            Some((index, self.slots[index as usize].take_if(|it| it.region.start == start)?))
        });
        let Some((index, Attached { checksum, value, .. })) = found else {
            let message = format_args!("no attached region starts at {start:#x}");
            return Err(Error::text(ErrorKind::NotAttached, message));
        };
        self.by_start.remove(position);
        self.holes.push(Reverse(index));
        while self.slots.pop_if(|slot| slot.is_none()).is_some() {}
        self.header.digest = self.header.digest.wrapping_sub(checksum);
        self.publish(table, index, [0; 5]);
        Ok(value)
    }

    fn publish(&mut self, table: &Table, index: u32, slot: [u64; 5]) {
        self.header.used = self.slots.len() as u64;
        self.header.generation += 2;
        table.update(self.header, index, slot);
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.slots.into_iter().flatten().map(|attached| attached.value)
    }
}
