//! Tests of what each processor's module provides. They run on that processor, or its emulator.

#![expect(clippy::undocumented_unsafe_blocks, reason = "calls into the tests' own assembly")]

#[cfg(target_arch = "x86_64")]
mod foreign;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "powerpc64", path = "ppc64le.rs")]
mod native;
mod objdump;
mod registers;
mod sites;
#[cfg(not(target_arch = "x86_64"))]
mod words;

use crate::arch::findings::{Code, Findings, Function};
use crate::patch::text::{self, Text};
use crate::sys::maps::with_mappings;
use crate::sys::wrappers::Wrappers;
use std::ops::Range;

#[cfg(target_arch = "x86_64")]
const CONSTANTS_AT: usize = 0x100;

/// Some bytes, which may be one function.
#[derive(Default)]
struct Bytes<'a> {
    code: &'a [u8],
    is_function: bool,
    #[cfg(target_arch = "x86_64")]
    is_go: bool,
    #[cfg(target_arch = "x86_64")]
    constants: &'a [u8],
}

impl Code for Bytes<'_> {
    fn bytes(&self, offsets: Range<usize>) -> &[u8] {
        self.code.get(offsets.start..offsets.end.min(self.code.len())).unwrap_or_default()
    }

    fn function_at(&self, offset: usize) -> Option<Function> {
        let code = 0..self.code.len();
        (self.is_function && code.contains(&offset))
            .then_some(Function { code, has_landing_pads: false })
    }

    #[cfg(target_arch = "x86_64")]
    fn address(&self) -> usize {
        0
    }

    #[cfg(target_arch = "x86_64")]
    fn constant(&self, addr: usize, len: usize) -> Option<&[u8]> {
        self.constants.get(addr.checked_sub(CONSTANTS_AT)?..)?.get(..len)
    }

    #[cfg(target_arch = "x86_64")]
    fn has_go(&self) -> bool {
        self.is_go
    }
}

impl Bytes<'_> {
    fn survey(&self, within: Range<usize>) -> Findings {
        let mut findings = Findings::default();
        crate::arch::survey(self, within, &mut findings).unwrap();
        findings
    }
}

/// All of this process's code that needs hooks.
fn texts() -> Vec<Text> {
    let all = with_mappings(|mappings| text::resident(mappings, Wrappers::find()?.anchors()));
    all.unwrap()
}
