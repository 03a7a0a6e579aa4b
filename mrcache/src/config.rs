//! The options: one grammar for code, the C string and the environment.

use crate::limits::default_max_bytes;
use crate::monitors::Choice;
use crate::{Error, ErrorKind, quantity};
use std::{env, fmt};

const ENV_PREFIX: &str = "MRCACHE_";

#[derive(Clone, Copy)]
enum Key {
    Monitors,
    MaxEntries,
    MaxBytes,
    Strict,
    Background,
}

const KEYS: [(Key, &str); 5] = [
    (Key::Monitors, "monitors"),
    (Key::MaxEntries, "max_entries"),
    (Key::MaxBytes, "max_bytes"),
    (Key::Strict, "strict"),
    (Key::Background, "background"),
];

/// Where an option's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nothing set it.
    Default,
    /// An `MRCACHE_<KEY>` variable.
    Environment,
    /// A method of [`Config`].
    Code,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Environment => "environment",
            Self::Code => "code",
        })
    }
}

/// One option as it stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its name.
    pub key: &'static str,
    /// Its value, in a form that [`Config::with_options`] reads.
    pub value: String,
    /// What set it.
    pub source: Source,
}

/// The options of a cache.
///
/// | key | values | default |
/// |---|---|---|
/// | `monitors` | names joined by `+`, `auto` or `none` | `auto` |
/// | `max_entries` | a count, or `inf` | 16384 |
/// | `max_bytes` | `512M`, `4GiB`, `1.5g`, a byte count, or `inf` | see [`with_max_bytes`](Self::with_max_bytes) |
/// | `strict` | `on` or `off` | `off` |
/// | `background` | `on` or `off` | `on` |
///
/// ```
/// let config = mrcache::Config::from_env()?.with_options("max_bytes = 4 GB, strict = on")?;
/// # Ok::<(), mrcache::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) monitors: Choice,
    pub(crate) max_entries: usize,
    pub(crate) max_bytes: Option<usize>,
    pub(crate) strict: bool,
    pub(crate) background: bool,
    sources: [Source; KEYS.len()],
}

/// The defaults, without the environment.
impl Default for Config {
    fn default() -> Self {
        Self {
            monitors: Choice::Auto,
            max_entries: 16384,
            max_bytes: None,
            strict: false,
            background: true,
            sources: [Source::Default; KEYS.len()],
        }
    }
}

impl Config {
    /// The defaults, overridden by the `MRCACHE_<KEY>` variables that are not empty.
    pub fn from_env() -> Result<Self, Error> {
        let mut config = Self::default();
        for (name, value) in env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            if let Some(key) = name.strip_prefix(ENV_PREFIX)
                && !value.trim().is_empty()
            {
                let result = config.set(key, &value, Source::Environment);
                result.map_err(|why| {
                    bad_option(format!("environment variable {}: {why}", quote(&name)))
                })?;
            }
        }
        Ok(config)
    }

    /// Applies `key=value,key=value`. Letter case and spaces do not matter; the last value wins.
    pub fn with_options(mut self, options: &str) -> Result<Self, Error> {
        for option in options.split(',').filter(|option| !option.trim().is_empty()) {
            let result = match option.split_once('=') {
                Some((key, value)) => self.set(key, value, Source::Code),
                None => {
                    Err(format!("{} is not of the form key=value; {}", quote(option), list_keys()))
                }
            };
            result.map_err(bad_option)?;
        }
        Ok(self)
    }

    /// Chooses the monitors: names joined by `+`, `auto`, or `none`, which caches nothing.
    ///
    /// `auto` takes the first of `memhooks`, `ucx` and `uffd` that starts, and each GPU monitor
    /// once its driver is in use. A named monitor that cannot start is an error.
    pub fn with_monitors(mut self, monitors: &str) -> Result<Self, Error> {
        self.set("monitors", monitors, Source::Code).map_err(bad_option)?;
        Ok(self)
    }

    /// Bounds the number of entries kept. `usize::MAX` means no bound.
    pub fn with_max_entries(self, max_entries: usize) -> Self {
        Self { max_entries, ..self }.set_by_code(Key::MaxEntries)
    }

    /// Bounds the bytes that this cache keeps. `usize::MAX` means no bound.
    ///
    /// Caches without a bound of their own share one: a quarter of the memory that the process
    /// may use, and at most half of its [lock limit](crate::lock_limit).
    pub fn with_max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }.set_by_code(Key::MaxBytes)
    }

    /// Runs `memhooks` and `uffd` together, asks the kernel on every hit, and caches no
    /// file-backed or shared memory. If either monitor cannot start, opening the cache fails.
    pub fn with_strict(self, strict: bool) -> Self {
        Self { strict, ..self }.set_by_code(Key::Strict)
    }

    /// Without the background thread, the registrar is called only from the program's threads,
    /// and freed memory stays pinned until a miss or [`Cache::reclaim`](crate::Cache::reclaim).
    pub fn with_background(self, background: bool) -> Self {
        Self { background, ..self }.set_by_code(Key::Background)
    }

    /// Every option, with its value and its source.
    pub fn settings(&self) -> Vec<Setting> {
        let value = |key: Key| match key {
            Key::Monitors => self.monitors.to_string(),
            Key::MaxEntries => quantity::show_count(self.max_entries),
            Key::MaxBytes => quantity::show_size(self.max_bytes.unwrap_or_else(default_max_bytes)),
            Key::Strict => quantity::show_switch(self.strict),
            Key::Background => quantity::show_switch(self.background),
        };
        KEYS.map(|(key, name)| Setting {
            key: name,
            value: value(key),
            source: self.sources[key as usize],
        })
        .into()
    }

    fn set_by_code(mut self, key: Key) -> Self {
        self.sources[key as usize] = Source::Code;
        self
    }

    fn set(&mut self, typed_key: &str, typed_value: &str, source: Source) -> Result<(), String> {
        let letters = |key: &str| normalise(key).replace(['_', '-'], "");
        let wanted = letters(typed_key);
        let found = KEYS.into_iter().find(|(_, name)| letters(name) == wanted);
        let (key, name) =
            found.ok_or_else(|| format!("unknown option {}; {}", quote(typed_key), list_keys()))?;
        let value = normalise(typed_value);
        let bad = |allowed: &str| {
            format!("bad value {} for `{name}`: expected {allowed}", quote(typed_value))
        };
        match key {
            Key::Monitors => {
                self.monitors = Choice::parse(&value).map_err(|allowed| bad(&allowed))?
            }
            Key::MaxEntries => {
                self.max_entries = quantity::count(&value).ok_or_else(|| bad(quantity::COUNT))?
            }
            Key::MaxBytes => {
                self.max_bytes = Some(quantity::size(&value).ok_or_else(|| bad(quantity::SIZE))?)
            }
            Key::Strict => {
                self.strict = quantity::switch(&value).ok_or_else(|| bad(quantity::SWITCH))?
            }
            Key::Background => {
                self.background = quantity::switch(&value).ok_or_else(|| bad(quantity::SWITCH))?
            }
        }
        self.sources[key as usize] = source;
        Ok(())
    }
}

fn normalise(text: &str) -> String {
    text.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase()).collect()
}

fn list_keys() -> String {
    format!("the options are {}", KEYS.map(|(_, name)| name).join(", "))
}

/// The user's text for a message, cut short and with anything invisible spelled out.
fn quote(text: &str) -> String {
    let mut chars = text.trim().chars();
    let shown: String = chars.by_ref().take(64).flat_map(char::escape_debug).collect();
    format!("`{shown}{}`", if chars.next().is_some() { "..." } else { "" })
}

fn bad_option(message: String) -> Error {
    Error::new(ErrorKind::BadOption, message)
}
