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

use crate::patch::text::{self, Text};
use crate::sys::maps::with_mappings;
use crate::sys::wrappers::Wrappers;

/// All of this process's code that needs hooks.
fn texts() -> Vec<Text> {
    let all = with_mappings(|mappings| {
        let mut texts = text::resident(mappings, Wrappers::find()?.anchors())?;
        texts.extend(text::others(mappings, &texts)?);
        Ok(texts)
    });
    all.unwrap()
}
