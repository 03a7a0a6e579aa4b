//! The log that `MRCACHE_LOG` asks for. It takes no lock and allocates nothing, so it also works
//! in a forked child and without memory.

use mrcache_process::{keeping_errno, secure_variable};
use std::fmt::Arguments;
use std::io::{Cursor, Write};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How much is printed. Each level includes those before it.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "they are `tracing`'s levels")]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

/// The words for each level. The first is its name.
const WORDS: [&[&str]; 5] = [
    &["off", "0", "no", "false", "none", ""],
    &["error"],
    &["warn", "warning"],
    &["info"],
    &["debug", "trace", "all", "on", "1", "yes", "true"],
];

const UNREAD: u8 = u8::MAX;
static WANTED: AtomicU8 = AtomicU8::new(UNREAD);

/// Whether events of this level are printed. The first call reads the variable.
#[inline]
pub fn wants(level: Level) -> bool {
    let wanted = WANTED.load(Relaxed);
    level as u8 <= wanted && (wanted != UNREAD || level as u8 <= read_variable())
}

#[cold]
fn read_variable() -> u8 {
    let value = secure_variable(c"MRCACHE_LOG").unwrap_or_default();
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\'');
    let word = value.to_str().unwrap_or("?").trim_matches(is_padding);
    let level = WORDS.iter().position(|words| words.iter().any(|it| it.eq_ignore_ascii_case(word)));
    let wanted = level.unwrap_or(Level::Debug as usize) as u8;
    if WANTED.swap(wanted, Relaxed) == UNREAD && level.is_none() {
        let levels = "off, error, warn, info and debug";
        print(Level::Warn, format_args!("MRCACHE_LOG={value:?} is none of {levels}; using debug"));
    }
    wanted
}

/// Prints a line with one `write`, so that the lines of threads and ranks do not mix. A very long
/// one is cut short.
#[cold]
#[inline(never)]
pub fn print(level: Level, text: Arguments<'_>) {
    let mut line = [b'\n'; 1024];
    let mut cursor = Cursor::new(&mut line[..1023]);
    let _ = write!(cursor, "mrcache[{}] {}: {text}", std::process::id(), WORDS[level as usize][0]);
    let len = cursor.position() as usize + 1;
    let _ = keeping_errno(|| crate::output::write_all(libc::STDERR_FILENO, &line[..len]));
}
