//! Seeded fuzzing of the parser of `/proc/self/maps`.

use super::parse_mappings;
use fastrand::Rng;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;

#[derive(Clone, Debug, PartialEq)]
struct Line {
    start: usize,
    end: usize,
    /// Readable, writable, executable, shared.
    flags: [bool; 4],
    offset: u64,
    inode: u64,
    name: Vec<u8>,
}

impl Line {
    fn random(rng: &mut Rng) -> Self {
        let start = rng.usize(..1 << 47) >> rng.u32(..40);
        let name = match rng.u8(..5) {
            0 => Vec::new(),
            1 => b"[heap]".to_vec(),
            2 => b"/a name  with spaces\\012 (deleted)".to_vec(),
            3 => b"/SYSV00000000 (deleted)".to_vec(),
            _ => {
                let len = rng.usize(..400);
                std::iter::once(b'/').chain((0..len).map(|_| rng.u8(b' '..))).collect()
            }
        };
        Self {
            start,
            end: start + rng.usize(1..1 << 40),
            flags: [(); 4].map(|()| rng.bool()),
            offset: rng.u64(..) >> rng.u32(..64),
            inode: rng.u64(..) >> rng.u32(..64),
            name,
        }
    }

    /// As the kernel prints it.
    fn print(&self) -> Vec<u8> {
        let Self { start, end, offset, inode, .. } = self;
        let letters = [['-', 'r'], ['-', 'w'], ['-', 'x'], ['p', 's']];
        let flags: String =
            letters.iter().zip(self.flags).map(|(of, on)| of[on as usize]).collect();
        let columns = format!("{start:08x}-{end:08x} {flags} {offset:08x} fe:01 {inode} ");
        let columns = if self.name.is_empty() { columns } else { format!("{columns:72} ") };
        [columns.as_bytes(), &self.name, b"\n"].concat()
    }

    /// Whether `parsed` is this line, but for the end of a long name.
    fn is_read_as(&self, parsed: &Self) -> bool {
        self.name.starts_with(&parsed.name)
            && parsed.name.len() >= self.name.len().min(128)
            && *self == Self { name: self.name.clone(), ..parsed.clone() }
    }
}

/// Feeds `text` in pieces of random size, with interruptions.
fn parse(mut text: &[u8], rng: &mut Rng) -> (Vec<Line>, Result<(), ErrorKind>) {
    let read = |buffer: &mut [u8]| {
        if rng.u8(..8) == 0 {
            return Err(ErrorKind::Interrupted.into());
        }
        let len = (rng.usize(..=buffer.len()) >> rng.u32(..8)).max(1);
        io::Read::read(&mut text, &mut buffer[..len])
    };
    let mut lines = Vec::new();
    let outcome = parse_mappings(read, |mapping| {
        lines.push(Line {
            start: mapping.range.start(),
            end: mapping.range.end(),
            flags: [mapping.readable, mapping.writable, mapping.executable, mapping.shared],
            offset: mapping.offset,
            inode: mapping.inode,
            name: mapping.name.to_vec(),
        });
        ControlFlow::Continue(())
    });
    (lines, outcome.map_err(|error| error.kind()))
}

fn mutate(text: &mut Vec<u8>, rng: &mut Rng) {
    const PIECES: [&[u8]; 8] =
        [b"\n", b" ", b"-", b"+", b"\0", b"\xff", b"ffffffffffffffff", &[b'0'; 300]];
    let at = rng.usize(..=text.len());
    let until = (at + rng.usize(..12)).min(text.len());
    match rng.u8(..4) {
        0 => drop(text.drain(at..until)),
        1 => drop(text.splice(at..at, PIECES[rng.usize(..PIECES.len())].iter().copied())),
        2 => rng.fill(&mut text[at..until]),
        _ => text.truncate(at),
    }
}

#[test]
fn every_line_that_the_kernel_can_print_is_read_back() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let lines: Vec<_> = (0..rng.usize(..12)).map(|_| Line::random(rng)).collect();
        let (parsed, outcome) = parse(&lines.iter().flat_map(Line::print).collect::<Vec<_>>(), rng);
        assert_eq!((parsed.len(), outcome), (lines.len(), Ok(())), "seed {seed}");
        for (line, parsed) in lines.iter().zip(&parsed) {
            assert!(line.is_read_as(parsed), "seed {seed}: {line:?} became {parsed:?}");
        }
    }
}

#[test]
fn a_damaged_line_is_never_skipped_and_harms_no_other() {
    let mut rejected = 0;
    for seed in 0..10_000 {
        let rng = &mut Rng::with_seed(seed);
        let [first, middle, last] = [(); 3].map(|()| Line::random(rng));
        let mut damaged = middle.print();
        damaged.pop();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut damaged, rng));
        let text = [first.print(), damaged, b"\n".to_vec(), last.print()].concat();
        let (parsed, outcome) = parse(&text, rng);
        assert!(first.is_read_as(&parsed[0]), "seed {seed}");
        assert!(parsed.iter().all(|line| line.start <= line.end), "seed {seed}");
        if outcome.is_ok() {
            let lines = text.iter().filter(|&&byte| byte == b'\n').count();
            assert_eq!(parsed.len(), lines, "seed {seed}");
            assert!(last.is_read_as(&parsed[lines - 1]), "seed {seed}");
        } else {
            assert_eq!(outcome, Err(ErrorKind::InvalidData), "seed {seed}");
            rejected += 1;
        }
    }
    assert!((1000..9000).contains(&rejected), "the mutations are too weak or strong: {rejected}");
}

#[test]
fn a_list_that_is_cut_inside_a_line_is_an_error() {
    let rng = &mut Rng::with_seed(0);
    let text = Line::random(rng).print();
    for len in 1..text.len() {
        assert_eq!(parse(&text[..len], rng), (vec![], Err(ErrorKind::UnexpectedEof)));
    }
}

#[test]
fn a_failed_read_is_passed_on() {
    let failed = parse_mappings(|_| Err(ErrorKind::OutOfMemory.into()), |_| unreachable!());
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::OutOfMemory);
}
