//! Finding the sites in aarch64 code.

use crate::arch::words::{Isa, Meaning, WORD, distance, word_at};
use crate::arch::{Origin, Site};

const SVC: u32 = 0xd400_0001;

pub(crate) const ISA: Isa = Isa { system_calls: &[SVC], decode, filter_site, may_change_number };

/// The destination is in the lowest bits, and the second one of a pair in bits 10 to 14.
fn may_change_number(word: u32) -> bool {
    let is_pair = word & 0x3a40_0000 == 0x2840_0000;
    word & 31 == 8 || is_pair && word >> 10 & 31 == 8
}

fn decode(word: u32) -> Meaning {
    let is = |mask: u32, bits: u32| word & mask == bits;
    let branch = |low, bits, is_conditional| Meaning::Branch {
        distance: distance(word, low, bits),
        is_conditional,
    };
    match word {
        SVC => Meaning::SystemCall,
        // mov x8, #number
        _ if is(0x7fe0_001f, 0x5280_0008) => Meaning::Number((word >> 5 & 0xffff) as usize),
        // mov w8, w0
        _ if is(0x7fff_ffff, 0x2a00_03e8) => Meaning::NumberFromArgument,
        // b
        _ if is(0xfc00_0000, 0x1400_0000) => branch(0, 26, false),
        // b.cond; cbz and cbnz
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => branch(5, 19, true),
        // tbz and tbnz
        _ if is(0x7e00_0000, 0x3600_0000) => branch(5, 14, true),
        // bl; br, blr and ret, with or without pointer authentication
        _ if is(0xfc00_0000, 0x9400_0000) || is(0xfe00_0000, 0xd600_0000) => Meaning::Leave,
        _ => Meaning::Other,
    }
}

/// `syscall()` moves its arguments down and makes the call. The last move gives way to the jump,
/// so that a call that is not hooked can come back to the `svc`.
fn filter_site(code: &[u8], start: usize) -> Option<Site> {
    let is_move = |word: u32| word & 0x7fe0_ffe0 == 0x2a00_03e0;
    let mut offsets = (start..).step_by(WORD).take(16);
    let call = offsets.find(|&offset| !word_at(code, offset).is_some_and(is_move))?;
    (word_at(code, call)? == SVC).then(|| Site {
        at: call - WORD,
        end: call + WORD,
        call: None,
        origin: Origin::Libc,
    })
}
