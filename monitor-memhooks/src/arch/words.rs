//! What aarch64 and ppc64le share: every instruction is one aligned little-endian word, so the
//! system call itself gives way to the jump.

use super::findings::{Code, Findings, Numbers};
use super::link::{Intercept, Link};
use super::{Origin, SearchError, Site, Trampoline, occurrences};
use crate::arch::call::{Call, is_hooked_fork};
use monitor_core::AddrRange;
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;

pub(super) const WORD: usize = 4;
/// How far from a system call its number may be loaded.
const NEIGHBOURHOOD: usize = 512;

/// As much of an instruction's meaning as the search needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    SystemCall,
    /// Loads a constant into the register for the call's number.
    Number(usize),
    /// Copies the first argument into that register: the start of `syscall()`.
    NumberFromArgument,
    Branch {
        distance: isize,
        is_conditional: bool,
    },
    /// A call, a return or an indirect jump, after which the number is gone.
    Leave,
    Other,
}

/// One processor's instructions.
pub(crate) struct Isa {
    /// The encodings of a system call.
    pub(super) system_calls: &'static [u32],
    pub(super) decode: fn(u32) -> Meaning,
    /// The site in the `syscall()` that starts at an offset, if that is what starts there.
    pub(super) filter_site: fn(&[u8], usize) -> Option<Site>,
    /// Whether an instruction of no other meaning may write to the register for the number.
    pub(super) may_change_number: fn(u32) -> bool,
}

/// This follows the call in `enter_kernel`, in every copy of this library. Surveys pass over that.
const OWN_MARK: u32 = u32::from_le_bytes(*b"mrch");

/// The one stub keeps every register.
pub(crate) fn link_for(
    _: Origin,
    original: &[u8],
    addr: usize,
    hook: Intercept,
    next: Option<&'static Link>,
) -> Result<Link, NoMemory> {
    Ok(Link::new(
        super::native::stub as *const () as usize,
        hook,
        hook,
        addr + original.len(),
        next,
    ))
}

pub(crate) fn put_jump(site: &mut [u8], from: usize, to: usize) -> usize {
    site[..WORD].copy_from_slice(&super::native::jump(from, to));
    WORD
}

/// Every instruction has room for a jump.
pub(crate) fn forced_targets(_: &[u8], _: usize) -> Option<AddrRange> {
    None
}

pub(super) fn word_at(code: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*code.get(offset..)?.first_chunk()?))
}

impl Trampoline {
    pub(super) fn add_words(&mut self, words: &[u32]) {
        words.iter().for_each(|word| self.add(&word.to_le_bytes()));
    }
}

/// The `bits` bits from bit `low` up, as a signed number of words, in bytes.
pub(super) fn distance(word: u32, low: u32, bits: u32) -> isize {
    ((word << (32 - low - bits)) as i32 >> (32 - bits)) as isize * WORD as isize
}

/// The inverse of [`distance`].
pub(super) fn distance_field(from: usize, to: usize, low: u32, bits: u32) -> u32 {
    ((to.wrapping_sub(from) / WORD) as u32 & ((1 << bits) - 1)) << low
}

impl Isa {
    /// Follows every path from each load of a hooked number. That may find a call too many, which
    /// does no harm, as the hook looks at the real number.
    pub(super) fn find_sites(&self, code: &[u8]) -> Result<Vec<Site>, SearchError> {
        let mut sites = Vec::new();
        for offset in self.near_system_calls(code)? {
            match word_at(code, offset).map(self.decode) {
                Some(Meaning::Number(number))
                    if Call::from_number(number).is_some() || is_hooked_fork(number) =>
                {
                    let call = Call::from_number(number);
                    let reached = self.calls_reached(code, offset)?;
                    let site = |at| Site { at, end: at + WORD, call, origin: Origin::Libc };
                    heap::extend(&mut sites, reached.into_iter().map(site))?;
                }
                Some(Meaning::NumberFromArgument) => {
                    heap::extend(&mut sites, (self.filter_site)(code, offset))?
                }
                _ => {}
            }
        }
        // Of two that start together, the one of `syscall()` is longer, and stays.
        sites.sort_unstable_by_key(|site| (site.at, usize::MAX - site.end));
        sites.dedup_by_key(|site| site.at);
        match sites.array_windows().find(|[first, second]| second.at < first.end) {
            Some([_, second]) => Err(SearchError::UnknownCode { offset: second.at }),
            None => Ok(sites),
        }
    }

    /// Nothing is patched outside libc on these processors, so this only tells which calls matter.
    /// A call is harmless if the instructions that run straight into it load a number that is not
    /// hooked, and no path from the load of a hooked one joins them.
    pub(super) fn survey(
        &self,
        code: &dyn Code,
        within: Range<usize>,
        findings: &mut Findings,
    ) -> Result<(), NoMemory> {
        let searched = code.bytes(within.start..within.end + WORD - 1);
        for encoding in self.system_calls {
            let needle = encoding.to_le_bytes();
            let calls = occurrences(searched, &needle).map(|at| within.start + at);
            for offset in calls.filter(|offset| offset % WORD == 0) {
                let call = offset.min(2 * NEIGHBOURHOOD);
                let around = code.bytes(offset - call..offset + 2 * NEIGHBOURHOOD);
                if !(1..=4).any(|n| word_at(around, call + n * WORD) == Some(OWN_MARK)) {
                    findings.add(offset, self.numbers(around, call)?, [], false)?;
                }
            }
        }
        Ok(())
    }

    fn numbers(&self, code: &[u8], call: usize) -> Result<Numbers, NoMemory> {
        let around = (call.saturating_sub(NEIGHBOURHOOD)..call + NEIGHBOURHOOD).step_by(WORD);
        let words = around.filter_map(|offset| Some((offset, word_at(code, offset)?)));
        let mut numbers = Numbers::UNKNOWN;
        for (_, word) in words.clone().take_while(|&(offset, _)| offset < call) {
            numbers = match (self.decode)(word) {
                Meaning::Number(number) => Numbers::default().with(number),
                Meaning::Other if !(self.may_change_number)(word) => numbers,
                Meaning::Branch { is_conditional: true, .. } => numbers,
                Meaning::SystemCall if cfg!(target_arch = "aarch64") => numbers,
                _ => Numbers::UNKNOWN,
            };
        }
        for (offset, word) in words {
            if let Meaning::Number(number) = (self.decode)(word)
                && self.calls_reached(code, offset)?.contains(&call)
            {
                numbers = numbers.with(number);
            }
        }
        Ok(numbers)
    }

    /// Each offset, once, that lies in the neighbourhood of a system call.
    fn near_system_calls(&self, code: &[u8]) -> Result<impl Iterator<Item = usize>, NoMemory> {
        let mut calls = Vec::new();
        for encoding in self.system_calls {
            let needle = encoding.to_le_bytes();
            heap::extend(&mut calls, occurrences(code, &needle).filter(|at| at % WORD == 0))?;
        }
        calls.sort_unstable();
        let mut done = 0;
        Ok(calls.into_iter().flat_map(move |call| {
            let start = call.saturating_sub(NEIGHBOURHOOD).max(done);
            done = call + NEIGHBOURHOOD;
            (start..done).step_by(WORD)
        }))
    }

    fn calls_reached(&self, code: &[u8], load: usize) -> Result<Vec<usize>, NoMemory> {
        let (mut calls, mut reached) = (Vec::new(), heap::collect([load + WORD])?);
        let mut done = 0;
        while let Some(&offset) = reached.get(done) {
            done += 1;
            let (jumps_to, goes_on) = match word_at(code, offset).map(self.decode) {
                Some(Meaning::SystemCall) => {
                    heap::push(&mut calls, offset)?;
                    // aarch64 keeps the number across a call, and a retry may rely on it.
                    (None, cfg!(target_arch = "aarch64"))
                }
                Some(Meaning::Branch { distance, is_conditional }) => {
                    (offset.checked_add_signed(distance), is_conditional)
                }
                meaning => (None, meaning == Some(Meaning::Other)),
            };
            for next in jumps_to.into_iter().chain(goes_on.then_some(offset + WORD)) {
                if next.abs_diff(load) <= NEIGHBOURHOOD && !reached.contains(&next) {
                    heap::push(&mut reached, next)?;
                }
            }
        }
        Ok(calls)
    }
}
