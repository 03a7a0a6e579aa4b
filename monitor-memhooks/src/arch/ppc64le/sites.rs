//! Finding the sites in ppc64le code. A wrapper has both `scv` and `sc`, and picks at run time.

use crate::arch::words::{Isa, Meaning, WORD, distance, word_at};
use crate::arch::{Origin, Site};

pub(super) const SC: u32 = 0x4400_0002;
const SCV: u32 = 0x4400_0001;

pub(crate) const ISA: Isa =
    Isa { system_calls: &[SC, SCV], decode, filter_site, may_change_number };

/// Loads and sums name their destination in the first field, and logical instructions in the second.
fn may_change_number(word: u32) -> bool {
    let is_constant = matches!(word >> 26, 14 | 15);
    word >> 21 & 31 == 0 || !is_constant && word >> 16 & 31 == 0
}

fn decode(word: u32) -> Meaning {
    // The option that makes a conditional form branch always.
    let is_conditional = word >> 21 & 0b10100 != 0b10100;
    let (is_plain, links) = (word & 3 == 0, word & 1 != 0);
    match word >> 26 {
        _ if word == SC || word == SCV => Meaning::SystemCall,
        // li r0, number
        _ if word >> 16 == 0x3800 => Meaning::Number((word & 0xffff) as usize),
        _ if word == mr(0, 3) => Meaning::NumberFromArgument,
        // b
        18 if is_plain => {
            Meaning::Branch { distance: distance(word, 2, 24), is_conditional: false }
        }
        // bc
        16 if is_plain => Meaning::Branch { distance: distance(word, 2, 14), is_conditional },
        16 | 18 => Meaning::Leave,
        // bclr and bcctr
        19 if matches!(word >> 1 & 0x3ff, 16 | 528) && (links || !is_conditional) => Meaning::Leave,
        _ => Meaning::Other,
    }
}

const fn mr(to: u32, from: u32) -> u32 {
    0x7c00_0378 | from << 21 | to << 16 | from << 11
}

/// `syscall()` moves its arguments down, and then chooses between `scv` and `sc`. The last move
/// gives way to the jump. A hooked call skips the choice and resumes after `sc`, so the choice
/// may change nothing but `r9` and `cr0`.
fn filter_site(code: &[u8], start: usize) -> Option<Site> {
    let word = |index: usize| word_at(code, start + index * WORD);
    if !(1..=6).all(|index| word(index) == Some(mr(index as u32 + 2, index as u32 + 3))) {
        return None;
    }
    // ld r9, n(r13); andis. r9, r9, n; cmpdi r13, n
    let is_choice = |word: u32| matches!(word >> 16, 0xe92d | 0x7529 | 0x2c2d);
    let index = (7..12).find(|&index| !word(index).is_some_and(is_choice))?;
    let call = match decode(word(index)?) {
        Meaning::Branch { distance: distance @ 0..256, .. } => index + distance as usize / WORD,
        _ => index,
    };
    let (at, end) = (start + 6 * WORD, start + (call + 1) * WORD);
    (word(call)? == SC).then_some(Site { at, end, call: None, origin: Origin::Libc })
}
