//! The check, on every miss, that libc's code is still what passed the self-test.

use crate::text::Text;
use crate::wrappers::Wrappers;
use crate::{arch, tripwire};

const WORD: usize = size_of::<u64>();

pub(crate) struct Guard {
    /// The aligned words that hold a patch or a wrapper's entry: address and value.
    words: Vec<(usize, u64)>,
    loads: u64,
}

impl Guard {
    /// `loads` is the tripwire's count from before the libraries were listed.
    pub(crate) fn new(resident: &[Text], wrappers: &Wrappers, loads: u64) -> Self {
        let patches = resident.iter().flat_map(|text| {
            text.sites.iter().map(|(site, _)| (text.range.start() + site.at, arch::JUMP_LEN))
        });
        let entries = wrappers.entries().map(|entry| (entry, arch::ENTRY_LEN));
        let mut addresses: Vec<usize> = patches
            .chain(entries)
            .flat_map(|(addr, len)| (addr / WORD * WORD..addr + len).step_by(WORD))
            .collect();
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
    // SAFETY: an aligned word of code that stays loaded, and lies outside any Rust allocation.
    unsafe { (addr as *const u64).read_volatile() }
}
