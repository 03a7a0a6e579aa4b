//! The check, on every miss, that libc's code is still what passed the self-test.

use crate::arch;
use crate::hook::tripwire;
use crate::patch::text::Text;
use crate::sys::wrappers::Wrappers;
use mrcache_process::heap::{self, NoMemory};

const WORD: usize = size_of::<u64>();

/// Words that hold a patch or a wrapper's entry, as address and value. A cache line of them.
#[repr(align(64))]
struct Line([(usize, u64); 4]);

pub(crate) struct Guard {
    lines: Vec<Line>,
    trips: u64,
}

impl Guard {
    /// `trips` is the tripwire's count from before the patching. So what another patcher has done
    /// since then is not taken for ours.
    pub(crate) fn new(
        resident: &[Text],
        wrappers: &Wrappers,
        trips: u64,
    ) -> Result<Self, NoMemory> {
        let patches = resident.iter().flat_map(|text| {
            let last = text.range().end() - WORD;
            text.sites().iter().map(move |(site, _)| last.min(text.range().start() + site.at))
        });
        let entries =
            wrappers.entries().into_iter().flat_map(|at| (at..at + arch::ENTRY_LEN).step_by(WORD));
        let mut addresses = heap::collect(patches.chain(entries))?;
        addresses.sort_unstable();
        addresses.dedup();
        // The last line is filled with repeats.
        let line = |addresses: &[usize]| {
            let addresses = std::array::from_fn(|index| addresses[index % addresses.len()]);
            Line(addresses.map(|addr| (addr, read(addr))))
        };
        Ok(Self { lines: heap::collect(addresses.chunks(4).map(line))?, trips })
    }

    #[inline]
    pub(crate) fn holds(&self) -> bool {
        let holds = |line: &Line| line.0.iter().all(|&(addr, was)| read(addr) == was);
        self.lines.iter().all(holds) && tripwire::trips() == self.trips
    }
}

#[inline]
fn read(addr: usize) -> u64 {
    #[repr(C, packed)]
    struct Unaligned(u64);
    // SAFETY: a word of code that stays loaded, and lies outside any Rust allocation.
    unsafe { (addr as *const Unaligned).read_volatile().0 }
}
