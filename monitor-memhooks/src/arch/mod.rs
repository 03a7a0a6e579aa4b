//! All that depends on the processor. Each module provides the names that are imported below.

pub(crate) mod call;
pub(crate) mod findings;
pub(crate) mod link;

use call::Call;
use findings::{Code, Findings};
use mrcache_process::heap::NoMemory;
use std::ops::Range;

#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "powerpc64", path = "ppc64le/mod.rs")]
mod native;
#[cfg(test)]
mod tests;
#[cfg(not(target_arch = "x86_64"))]
mod words;

/// How far into a wrapper another patcher's jump may reach.
pub(crate) use native::DIVERSION_LEN;
/// How many bytes of a wrapper's entry another patcher's jump is sure to start in.
pub(crate) use native::ENTRY_LEN;
/// Makes a system call, and returns its result or the negated error. It is not itself a site.
pub(crate) use native::enter_kernel;
/// The only addresses that the jump at a site can lead to, given its original bytes and their
/// address, if the instruction there is too short to make room for all of the jump.
pub(crate) use native::forced_targets;
/// The link for a site, given its original bytes and their address, and the hook.
pub(crate) use native::link_for;
/// Makes what was stored to a range visible to the fetching of instructions.
pub(crate) use native::make_fetchable;
/// Turns the original bytes of a site at one address into a jump to another, and says how many
/// of them that takes.
pub(crate) use native::put_jump;
/// The code that a site jumps to, given its original bytes, their address, and the code's own.
pub(crate) use native::trampoline;
/// The length of a debugger's breakpoint, and whether some bytes of that length are one.
pub(crate) use native::{BREAKPOINT_LEN, is_breakpoint};
/// The reach of the jump at a site, and where the bytes of a patched site lead, given their address.
pub(crate) use native::{JUMP_REACH, jump_target};
/// Bounds on the sizes of hugetlb pages.
pub(crate) use native::{LARGEST_HUGE_PAGE, SMALLEST_HUGE_PAGE};

/// The sites in libc's code, in rising order. A pure function of the bytes.
pub(crate) fn find_sites(code: &[u8]) -> Result<Vec<Site>, SearchError> {
    cfg_select! {
        target_arch = "x86_64" => native::find_sites(code),
        _ => native::ISA.find_sites(code),
    }
}

/// Adds the system calls that start `within` a part of some code other than libc's.
pub(crate) fn survey(
    code: &dyn Code,
    within: Range<usize>,
    findings: &mut Findings,
) -> Result<(), NoMemory> {
    cfg_select! {
        target_arch = "x86_64" => native::survey(code, within, findings),
        _ => native::ISA.survey(code, within, findings),
    }
}

/// What the code around a site takes for granted, and so what its hook has to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only libc is patched"))]
pub(crate) enum Origin {
    /// A function of libc's, which has no wide vector in a register.
    Libc,
    /// Any other code on an ordinary stack.
    Program,
    /// Go's runtime, whose stacks have no room for a hook.
    Go,
}

/// A run of instructions that ends in a system call. Offsets are into the code searched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// The first instruction, which the jump replaces.
    pub(crate) at: usize,
    /// Just past the system call, or past the instruction after it if that gives way.
    pub(crate) end: usize,
    /// This is `None` in `syscall()`, where the caller chooses, and in code other than libc's.
    pub(crate) call: Option<Call>,
    pub(crate) origin: Origin,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum SearchError {
    /// A hooked call is made in a way that cannot be patched.
    UnknownCode {
        offset: usize,
    },
    NoMemory,
}

impl From<NoMemory> for SearchError {
    fn from(_: NoMemory) -> Self {
        Self::NoMemory
    }
}

/// No site is longer either.
pub(crate) const LONGEST_TRAMPOLINE: usize = 128;

/// Instructions that are put together for a given address.
pub(crate) struct Trampoline {
    start: usize,
    bytes: [u8; LONGEST_TRAMPOLINE],
    len: usize,
}

impl Trampoline {
    fn at(start: usize) -> Self {
        Self { start, bytes: [0; LONGEST_TRAMPOLINE], len: 0 }
    }

    /// The address of the next instruction.
    fn here(&self) -> usize {
        self.start + self.len
    }

    fn add(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The offsets at which `needle` occurs.
fn occurrences<'a>(code: &'a [u8], needle: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    memchr::memmem::find_iter(code, needle)
}
