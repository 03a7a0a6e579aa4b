//! What a survey finds in code other than libc's, whose shapes nobody has vouched for.

use super::Site;
use super::call::{Call, Effect, is_hooked_fork};
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;

/// One entry of an unwind table: a function, or a part of one that the compiler has set aside.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has to decode"))]
pub(crate) struct Function {
    pub(crate) code: Range<usize>,
    /// Whether an exception can enter it at places to which no branch leads.
    pub(crate) has_landing_pads: bool,
}

/// A section of code, which is read from its file as it is needed.
pub(crate) trait Code {
    /// The bytes at these offsets, as far as the section reaches.
    fn bytes(&self, offsets: Range<usize>) -> &[u8];

    /// The function around an offset, as the unwind table has it. The offset may lie anywhere.
    fn function_at(&self, offset: usize) -> Option<Function>;

    /// The address that the object's file gives to the section.
    #[cfg(target_arch = "x86_64")]
    fn address(&self) -> usize;

    /// What the file has for `len` bytes at such an address, in any section.
    #[cfg(target_arch = "x86_64")]
    fn constant(&self, addr: usize, len: usize) -> Option<&[u8]>;

    /// Whether Go's linker has made the object, whose functions are then in no unwind table.
    #[cfg(target_arch = "x86_64")]
    fn has_go(&self) -> bool;
}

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

    /// Adds the call at `offset`, which can be patched at any one of the `choices`. The first
    /// of them `has_room` if a whole jump fits there.
    pub(super) fn add(
        &mut self,
        offset: usize,
        numbers: Numbers,
        choices: impl IntoIterator<Item = Site>,
        has_room: bool,
    ) -> Result<(), NoMemory> {
        if numbers.effect.is_none() {
            // A patch that may well be left out must not fail, so it needs room for a whole jump.
            let site = choices.into_iter().next().filter(|_| numbers.is_worth_hearing && has_room);
            return heap::extend(&mut self.sites, site);
        }
        self.makes_rings |= numbers.makes_rings;
        let before = self.sites.len();
        heap::extend(&mut self.sites, choices)?;
        if self.sites.len() == before && self.unpatchable.map(|it| it.0) < numbers.effect {
            self.unpatchable = numbers.effect.zip(Some(offset));
        }
        Ok(())
    }
}

/// What the numbers that can reach one system call instruction amount to.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbers {
    effect: Option<Effect>,
    makes_rings: bool,
    /// The call changes no page itself, and is patched only where that is easy.
    is_worth_hearing: bool,
    exits: bool,
    is_brk: bool,
}

impl Numbers {
    /// A call whose number cannot be told.
    pub(super) const UNKNOWN: Self = Self {
        effect: Some(Effect::Anything),
        makes_rings: false,
        is_worth_hearing: false,
        exits: false,
        is_brk: false,
    };

    pub(super) fn with(self, number: usize) -> Self {
        let call = Call::from_number(number);
        Self {
            effect: self.effect.max(call.and_then(Call::effect)),
            makes_rings: self.makes_rings || call == Some(Call::IoUringSetup),
            is_worth_hearing: self.is_worth_hearing
                || call == Some(Call::IoUringEnter)
                || is_hooked_fork(number),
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
