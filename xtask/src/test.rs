//! `cargo xtask test`: every test that needs no more than this machine has.

use crate::shell::{self, cargo};
use anyhow::Result;

pub const USAGE: &str = "usage: cargo xtask test [ARGUMENTS OF `cargo test`]";

/// Passes `args` on to `cargo test`.
pub fn run(args: &[String]) -> Result<()> {
    shell::run(cargo().args(["test", "--workspace", "--no-fail-fast"]).args(args))
}
