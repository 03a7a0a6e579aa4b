//! Version 1 of the table's bytes, as `docs/windows.md` gives them. It never changes.

use crate::Remote;
use xxhash_rust::xxh64::xxh64;

pub const HEADER_LEN: usize = 64;
pub const SLOT_LEN: usize = 40;
pub const MAX_CAPACITY: usize = 1 << 20;
/// The index of the header's word that is odd during an update.
pub const GENERATION_WORD: usize = 3;

const MAGIC: u64 = u64::from_le_bytes(*b"MRCWINDO");
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub capacity: u32,
    pub id: u64,
    pub generation: u64,
    /// The slots from this index on are empty.
    pub used: u64,
    /// The wrapping sum of the slots' checksums.
    pub digest: u64,
}

/// Why some bytes are not a header.
#[derive(Debug)]
pub enum BadHeader {
    NotATable,
    Newer(u32),
    Updating,
    /// Torn, or damaged.
    Checksum,
}

impl Header {
    pub fn encode(self) -> [u64; 8] {
        let shape = u64::from(self.capacity) << 32 | u64::from(VERSION);
        sealed([MAGIC, shape, self.id, self.generation, self.used, self.digest, 0, 0], 0)
    }

    pub fn decode(bytes: &[u8; HEADER_LEN]) -> Result<Self, BadHeader> {
        let [magic, shape, id, generation, used, digest, _reserved, checksum] = words(bytes);
        // The first two words are constant, so they cannot be torn.
        match (magic, shape as u32) {
            (MAGIC, VERSION) => {}
            (MAGIC, version) if version > VERSION => return Err(BadHeader::Newer(version)),
            _ => return Err(BadHeader::NotATable),
        }
        if generation % 2 == 1 {
            return Err(BadHeader::Updating);
        }
        if checksum != xxh64(&bytes[..HEADER_LEN - 8], 0) {
            return Err(BadHeader::Checksum);
        }
        Ok(Self { capacity: (shape >> 32) as u32, id, generation, used, digest })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    /// Of the first byte.
    pub remote: Remote,
}

pub enum Slot {
    Empty,
    Intact {
        region: Region,
        checksum: u64,
    },
    /// Torn, or damaged.
    Broken,
}

impl Region {
    /// A region never wraps.
    pub fn end(self) -> u64 {
        self.start + self.len
    }

    /// The slot's words in table `id`. The last is the checksum.
    pub fn encode(self, id: u64) -> [u64; 5] {
        sealed([self.start, self.len, self.remote.addr(), self.remote.key(), 0], id)
    }
}

impl Slot {
    pub fn decode(bytes: &[u8; SLOT_LEN], id: u64) -> Self {
        if *bytes == [0; SLOT_LEN] {
            return Self::Empty;
        }
        let [start, len, addr, key, checksum] = words(bytes);
        let is_range = len > 0 && start.max(addr).checked_add(len).is_some();
        if !is_range || checksum != xxh64(&bytes[..SLOT_LEN - 8], id) {
            return Self::Broken;
        }
        Self::Intact { region: Region { start, len, remote: Remote::new(addr, key) }, checksum }
    }
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

/// Sets the last word to the checksum of the others.
fn sealed<const N: usize>(mut words: [u64; N], seed: u64) -> [u64; N] {
    words[N - 1] = xxh64(words.map(u64::to_le_bytes)[..N - 1].as_flattened(), seed);
    words
}
