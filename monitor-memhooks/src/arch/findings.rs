//! What a survey finds in code other than libc's, whose shapes nobody has vouched for.

use super::Site;
use super::call::{Call, Effect};
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;

/// One entry of an unwind table: a function, or a part of one that the compiler has set aside.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has to decode"))]
pub(crate) struct Function {
    pub(crate) code: Range<usize>,
    /// Whether an exception can enter it at places to which no branch leads.
    pub(crate) has_landing_pads: bool,
}

/// Finds the function around an offset in the code that is being surveyed.
pub(crate) type FunctionAt<'a> = &'a dyn Fn(usize) -> Option<Function>;

/// The system calls in some code that may change pages.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Findings {
    sites: Vec<Site>,
    unpatchable: Option<(Effect, usize)>,
    makes_rings: bool,
}

impl Findings {
    /// The calls that can be patched. Sites with one end are choices, of which one is enough.
    pub(crate) fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The most that a call which cannot be patched may do, and the offset of such a call.
    pub(crate) fn unpatchable(&self) -> Option<(Effect, usize)> {
        self.unpatchable
    }

    /// Whether the code plainly sets up rings of io_uring.
    pub(crate) fn makes_rings(&self) -> bool {
        self.makes_rings
    }

    /// Adds the call at `offset`, which can be patched at any one of the `choices`.
    pub(super) fn add(
        &mut self,
        offset: usize,
        numbers: Numbers,
        choices: impl IntoIterator<Item = Site>,
    ) -> Result<(), NoMemory> {
        let Some(effect) = numbers.effect else { return Ok(()) };
        self.makes_rings |= numbers.makes_rings;
        let before = self.sites.len();
        heap::extend(&mut self.sites, choices)?;
        if self.sites.len() == before && self.unpatchable.is_none_or(|(worst, _)| worst < effect) {
            self.unpatchable = Some((effect, offset));
        }
        Ok(())
    }
}

/// What the numbers that can reach one system call instruction amount to.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbers {
    effect: Option<Effect>,
    makes_rings: bool,
    exits: bool,
    is_brk: bool,
}

impl Numbers {
    /// A call whose number cannot be told.
    pub(super) const UNKNOWN: Self =
        Self { effect: Some(Effect::Anything), makes_rings: false, exits: false, is_brk: false };

    pub(super) fn with(self, number: usize) -> Self {
        let call = Call::from_number(number);
        Self {
            effect: self.effect.max(call.map(Call::effect)),
            makes_rings: self.makes_rings || call == Some(Call::IoUringSetup),
            is_brk: self.is_brk || call == Some(Call::Brk),
            exits: self.exits || number == libc::SYS_exit as usize,
        }
    }

    /// Whether one of the numbers that can be told is that of `brk`.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn may_be_brk(self) -> bool {
        self.is_brk
    }

    /// Whether the call may end its thread.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn exits(self) -> bool {
        self.exits
    }
}
