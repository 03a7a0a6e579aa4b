//! The check, on every miss, that libc's code is still what passed the self-test.

use crate::text::Text;
use crate::wrappers::Wrappers;
use crate::{arch, tripwire};

const WORD: usize = size_of::<u64>();

pub(crate) struct Guard {
    /// The words that hold a patch or a wrapper's entry: address and value.
    words: Vec<(usize, u64)>,
    loads: u64,
}

impl Guard {
    /// `loads` is the tripwire's count from before the libraries were listed.
    pub(crate) fn new(resident: &[Text], wrappers: &Wrappers, loads: u64) -> Self {
        let patches = resident.iter().flat_map(|text| {
            let last = text.range.end() - WORD;
            text.sites.iter().map(move |(site, _)| last.min(text.range.start() + site.at))
        });
        let entries = wrappers.entries().flat_map(|at| (at..at + arch::ENTRY_LEN).step_by(WORD));
        let mut addresses: Vec<usize> = patches.chain(entries).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Self { words: addresses.into_iter().map(|addr| (addr, read(addr))).collect(), loads }
    }

    #[inline]
    pub(crate) fn holds(&self) -> bool {
        let difference = self.words.iter().fold(0, |sum, &(addr, was)| sum | read(addr) ^ was);
        difference == 0 && tripwire::loads() == self.loads
    }
}

#[inline]
fn read(addr: usize) -> u64 {
    #[repr(C, packed)]
    struct Unaligned(u64);
    // SAFETY: a word of code that stays loaded, and lies outside any Rust allocation.
    unsafe { (addr as *const Unaligned).read_volatile().0 }
}
