//! Telling a tool that is not installed from a check that has failed.

use anyhow::{Error, Result};
use std::path::{Path, PathBuf};
use std::{env, fmt};

/// This machine lacks an optional tool. The text says which, and how to get it.
#[derive(Debug)]
pub struct Missing(pub String);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// Whether this is CI, which installs every tool and so may skip nothing.
pub fn is_ci() -> bool {
    env::var_os("CI").is_some_and(|ci| !ci.is_empty())
}

/// Whether `error` says only that a tool is missing.
pub fn is_missing(error: &Error) -> bool {
    error.is::<Missing>()
}

fn lack(what: impl fmt::Display, part: &str) -> Error {
    Missing(format!("{what} is missing; `.ci/run {part}` installs it")).into()
}

/// `path`, if it is there. The named `part` of CI installs it.
pub fn file(path: PathBuf, part: &str) -> Result<PathBuf> {
    if path.exists() { Ok(path) } else { Err(lack(path.display(), part)) }
}

/// Fails unless a program is in the search path. The named `part` of CI installs it.
pub fn program(name: &str, part: &str) -> Result<()> {
    let has_it = |folder: PathBuf| Path::is_file(&folder.join(name));
    let is_there = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(has_it);
    if is_there { Ok(()) } else { Err(lack(name, part)) }
}
