//! The table's bytes, and its reader against torn, damaged and arbitrary ones.

use super::layout::{HEADER_LEN, Header, SLOT_LEN};
use super::{Lookup, Region, Snapshot, Table, Writer};
use crate::{Error, ErrorKind, Remote};
use fastrand::Rng;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

const ID: u64 = 0x1122_3344_5566_7788;
const FIRST: Region = region(0x7f00_0000_1000, 0x2000, 0x7f00_0000_1000, 0xa1b2_c3d4);
const THIRD: Region = region(0x5000, 0x18, 0x40, 0x0102_0304_0506_0708);

/// Made from the documented layout with the reference xxHash library. Never change it.
const VERSION_1: &str = "
    4d524357494e444f 0100000004000000 8877665544332211 0800000000000000
    0300000000000000 c48d27cf886f14e1 0000000000000000 4604741dd773c7c0
    00100000007f0000 0020000000000000 00100000007f0000 d4c3b2a100000000 b6fbe53ca4686249
    0000000000000000 0000000000000000 0000000000000000 0000000000000000 0000000000000000
    0050000000000000 1800000000000000 4000000000000000 0807060504030201 0e924192e406b297
    0000000000000000 0000000000000000 0000000000000000 0000000000000000 0000000000000000";

const fn region(start: u64, len: u64, addr: u64, key: u64) -> Region {
    Region { start, len, remote: Remote::new(addr, key) }
}

fn version_1() -> Vec<u8> {
    let word = |hex| u64::from_str_radix(hex, 16).unwrap().to_be_bytes();
    VERSION_1.split_whitespace().flat_map(word).collect()
}

fn bytes_of(table: &Table) -> Vec<u8> {
    let mut bytes = vec![0; table.range().len()];
    table.read(0, &mut bytes);
    bytes
}

/// A lookup in a table whose byte at each offset is what `byte` says at that moment.
fn refresh(
    len: usize,
    known: Option<&Rc<Snapshot>>,
    byte: impl Fn(u32, usize) -> u8,
) -> Result<Rc<Snapshot>, Error> {
    let reads = Cell::new(0);
    let read = |offset: usize, into: &mut [u8]| {
        assert!(!into.is_empty() && offset + into.len() <= len, "a read outside the table");
        assert!(reads.get() < 20, "the retries have no bound");
        (offset..).zip(into).for_each(|(offset, into)| *into = byte(reads.get(), offset));
        reads.set(reads.get() + 1);
        Ok(())
    };
    let lookup = Lookup::new(&read, ID, len as u64, Duration::ZERO);
    let header = lookup.header()?;
    match known.filter(|known| known.is_of(header)) {
        Some(known) => Ok(known.clone()),
        None => lookup.copy(header).map(Rc::new),
    }
}

fn parse(bytes: &[u8]) -> Result<Rc<Snapshot>, Error> {
    refresh(bytes.len(), None, |_, offset| bytes[offset])
}

fn verdict(bytes: &[u8]) -> Option<ErrorKind> {
    parse(bytes).err().map(|error| error.kind())
}

/// A table whose checksums are right, whatever it says.
fn forge(regions: &[Region], change: impl FnOnce(&mut Header)) -> Vec<u8> {
    let slots: Vec<_> = regions.iter().map(|region| region.encode(ID)).collect();
    let digest = slots.iter().fold(0_u64, |sum, slot| sum.wrapping_add(slot[4]));
    let used = slots.len() as u64;
    let mut header = Header { capacity: used as u32, id: ID, generation: 2, used, digest };
    change(&mut header);
    header.encode().iter().chain(slots.as_flattened()).flat_map(|w| w.to_le_bytes()).collect()
}

#[test]
fn the_writer_writes_the_bytes_of_version_1() {
    let (table, mut writer) = Writer::new(ID, 4).unwrap();
    for region in [FIRST, region(0x9000, 1, 2, 3), THIRD] {
        writer.insert(&table, region, ());
    }
    writer.remove(&table, 0x9000).unwrap();
    assert_eq!(bytes_of(&table), version_1());
}

#[test]
fn the_reader_reads_the_bytes_of_version_1() {
    let copy = parse(&version_1()).unwrap();
    assert_eq!(copy.find(FIRST.start, FIRST.len), Ok(FIRST.remote));
    assert_eq!(copy.find(0x5010, 8), Ok(Remote::new(0x50, 0x0102_0304_0506_0708)));
    assert_eq!(copy.find(0x5018, 0), Ok(THIRD.remote.plus(0x18)));
    assert_eq!(copy.find(0x5010, 9).unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(copy.find(0x5010, u64::MAX).unwrap_err().kind(), ErrorKind::OutOfRange);
    for addr in [0, 0x4fff, 0x5018, 0x9000, u64::MAX] {
        assert_eq!(copy.find(addr, 1).unwrap_err().kind(), ErrorKind::NotAttached);
    }
}

#[test]
fn every_flipped_bit_is_noticed() {
    for bit in 0..(HEADER_LEN + 3 * SLOT_LEN) * 8 {
        let mut bytes = version_1();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let expected = match bit {
            65..96 => ErrorKind::NewerTable,
            192 => ErrorKind::Busy,
            _ => ErrorKind::CorruptTable,
        };
        assert_eq!(verdict(&bytes), Some(expected), "bit {bit}");
    }
}

#[test]
fn right_checksums_do_not_excuse_impossible_contents() {
    assert_eq!(verdict(&forge(&[FIRST, THIRD], |_| {})), None);
    let impossible = [
        forge(&[FIRST], |header| header.used = 2),
        forge(&[FIRST], |header| header.used = u64::MAX),
        forge(&[FIRST], |header| (header.capacity, header.used) = (u32::MAX, 1 << 31)),
        forge(&[FIRST], |header| header.id += 1),
        forge(&[FIRST, THIRD], |header| header.used = 1),
        forge(&[FIRST, FIRST], |_| {}),
        forge(&[FIRST, region(FIRST.end() - 1, 8, 0, 0)], |_| {}),
        forge(&[region(8, 0, 8, 1)], |_| {}),
        forge(&[region(u64::MAX, 2, 8, 1)], |_| {}),
        forge(&[region(8, 2, u64::MAX, 1)], |_| {}),
    ];
    for (index, bytes) in impossible.iter().enumerate() {
        assert_eq!(verdict(bytes), Some(ErrorKind::CorruptTable), "table {index}");
    }
}

#[test]
fn mutated_and_arbitrary_bytes_never_yield_a_false_region() {
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = version_1();
        for _ in 0..rng.usize(1..4) {
            let count = [1, 8, SLOT_LEN, rng.usize(1..bytes.len())][rng.usize(..4)];
            let [to, from] = [(); 2].map(|()| rng.usize(..=bytes.len() - count));
            match rng.u8(..5) {
                0 => bytes[to..to + count].fill([0, 1, 0xff][rng.usize(..3)]),
                1 => bytes.copy_within(from..from + count, to),
                2 => bytes[HEADER_LEN..].rotate_left(SLOT_LEN),
                3 => rng.fill(&mut bytes[[0, 16, HEADER_LEN][from % 3]..]),
                _ => rng.fill(&mut bytes[to..to + count]),
            }
        }
        // Half of the headers are resealed, so that the checks behind the checksum are reached.
        if rng.bool() {
            let checksum = xxhash_rust::xxh64::xxh64(&bytes[..56], 0);
            bytes[56..64].copy_from_slice(&checksum.to_le_bytes());
        }
        let Ok(copy) = parse(&bytes) else {
            refused += 1;
            continue;
        };
        accepted += 1;
        let is_empty = bytes[40..48] == [0; 8];
        for region in [FIRST, THIRD] {
            let found = copy.find(region.start, region.len).ok();
            assert_eq!(found, (!is_empty).then_some(region.remote), "seed {seed}");
            assert!(copy.find(region.start - 1, 1).is_err(), "seed {seed}");
            assert!(copy.find(region.end(), 1).is_err(), "seed {seed}");
        }
    }
    assert!(accepted > 100 && refused > 10_000, "{accepted} accepted, {refused} refused");
}

/// Found by the test above: a zero digest under a right checksum, with no region among the slots.
#[test]
fn a_table_whose_used_slots_are_all_empty_is_empty() {
    let mut bytes = forge(&[FIRST, THIRD], |header| header.digest = 0);
    assert_eq!(verdict(&bytes), Some(ErrorKind::CorruptTable));
    bytes[HEADER_LEN..].fill(0);
    let error = parse(&bytes).unwrap().find(FIRST.start, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotAttached);
}

#[test]
fn sealed_tables_of_arbitrary_regions_answer_as_a_plain_search_does() {
    for seed in 0..5_000 {
        let mut rng = Rng::with_seed(seed);
        let mut edgy = || [rng.u64(..40), rng.u64(..), u64::MAX - rng.u64(..40)][rng.usize(..3)];
        let regions = [(); 2].map(|()| region(edgy(), edgy() % 50, edgy(), edgy()));
        let Ok(copy) = parse(&forge(&regions, |_| {})) else { continue };
        for _ in 0..20 {
            let (addr, len) = (edgy(), 1 + edgy() % 9);
            let holds = |r: &&Region| r.start <= addr && r.end().saturating_sub(addr) >= len;
            let expected = regions.iter().find(holds).map(|r| r.remote.plus(addr - r.start));
            assert_eq!(copy.find(addr, len).ok(), expected, "seed {seed}");
        }
    }
}

/// Each byte of each read comes from a random one of the states that the table passes through
/// during that read.
#[test]
fn a_read_torn_in_any_order_yields_only_what_was_attached_meanwhile() {
    const PLACES: u64 = 6;
    let (mut torn, mut whole) = (0, 0);
    for seed in 0..2_000 {
        let mut rng = Rng::with_seed(seed);
        let (table, mut writer) = Writer::new(ID, PLACES as usize).unwrap();
        let mut live = [None; PLACES as usize];
        let mut states = vec![(bytes_of(&table), live)];
        for key in 0..24 {
            let place = rng.u64(..PLACES);
            let new = region(0x1000 + place * 0x100, rng.u64(8..0x100), rng.u64(..1 << 60), key);
            match live[place as usize].take() {
                Some(_) => writer.remove(&table, new.start).unwrap(),
                None => writer.insert(&table, *live[place as usize].insert(new), ()),
            }
            states.push((bytes_of(&table), live));
        }
        let first = rng.usize(4..12);
        let known = parse(&states[first - rng.usize(..2)].0).unwrap();
        // Read number `n` begins in state `moments[n]`, and ends in the next.
        let mut moments = vec![first];
        for read in 0..20 {
            moments.push(moments[read] + if read < 5 { rng.usize(..3) } else { 0 });
        }
        let (rng, last) = (RefCell::new(rng), Cell::new(first));
        let copy = refresh(table.range().len(), Some(&known), |read, offset| {
            last.set(moments[read as usize + 1]);
            states[rng.borrow_mut().usize(moments[read as usize]..=last.get())].0[offset]
        })
        .unwrap_or_else(|error| panic!("seed {seed}: {error}"));

        let meanwhile = &states[first..=last.get()];
        let answers: Vec<_> = (0..PLACES).map(|n| copy.find(0x1000 + n * 0x100, 8).ok()).collect();
        let agrees = |live: &[Option<Region>], n: usize| live[n].map(|r| r.remote) == answers[n];
        for n in 0..answers.len() {
            assert!(meanwhile.iter().any(|(_, live)| agrees(live, n)), "seed {seed}");
        }
        if copy.is_whole() {
            let is_it = |(_, live): &(_, [_; 6])| (0..answers.len()).all(|n| agrees(live, n));
            assert!(meanwhile.iter().any(is_it), "seed {seed}: a mixture was kept as a copy");
        }
        *(if copy.is_whole() { &mut whole } else { &mut torn }) += 1;
    }
    assert!(torn > 200 && whole > 200, "{torn} torn, {whole} whole");
}

#[test]
fn an_unchanged_table_costs_one_read() {
    let bytes = version_1();
    let known = parse(&bytes).unwrap();
    let again = refresh(bytes.len(), Some(&known), |read, offset| {
        assert!(read == 0 && offset < HEADER_LEN);
        bytes[offset]
    });
    assert!(Rc::ptr_eq(&known, &again.unwrap()));
}

#[test]
fn the_writer_refuses_overlaps_and_fills_the_lowest_empty_slot() {
    const CAPACITY: usize = 12;
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (table, mut writer) = Writer::new(ID, CAPACITY).unwrap();
        let mut slots = [None::<Region>; CAPACITY];
        for key in 0..300 {
            let new = region(rng.u64(1..24) * 8, rng.u64(1..12), 0, key);
            let find = |wanted: &dyn Fn(Region) -> bool| {
                slots.iter().position(|slot| slot.is_some_and(wanted))
            };
            // It fills up and drains by turns.
            if rng.u64(..100) < key % 100 {
                let index = find(&|old| old.start == new.start);
                let removed = index.and_then(|index| slots[index].take());
                assert_eq!(writer.remove(&table, new.start).ok(), removed, "seed {seed}");
            } else {
                let overlaps = find(&|old| old.start < new.end() && new.start < old.end());
                let free = slots.iter().position(Option::is_none).filter(|_| overlaps.is_none());
                assert_eq!(writer.admit(new.start, new.len).is_ok(), free.is_some(), "seed {seed}");
                free.inspect(|&free| writer.insert(&table, new, *slots[free].insert(new)));
            }
            let (bytes, used) = (bytes_of(&table), slots.iter().rposition(Option::is_some));
            assert_eq!(usize::from(bytes[32]), used.map_or(0, |last| last + 1), "seed {seed}");
            let words = slots.map(|slot| slot.map_or([0; 5], |region| region.encode(ID)));
            let expected = words.as_flattened().iter().flat_map(|word| word.to_le_bytes());
            assert!(expected.eq(bytes[HEADER_LEN..].iter().copied()), "seed {seed}");
        }
    }
}
