//! The options: one grammar for code, the C string and the environment.

mod environment;
mod quantity;
mod spelling;
mod whole_allocations;

pub(crate) use whole_allocations::WholeAllocations;

use crate::registrar::Capabilities;
use crate::terms::{Error, ErrorKind};
use mrcache_huge::Scope;
use mrcache_process::heap::{self, joined};
use mrcache_process::shared_limit;
use mrcache_watch::Choice;
use std::fmt::{self, Display, Write};
use std::mem;

#[derive(Clone, Copy, Debug)]
enum Key {
    Monitors,
    MaxEntries,
    MaxBytes,
    Strict,
    Background,
    TrustFiles,
    Rights,
    Fork,
    HugePages,
    WholeAllocations,
}

const KEYS: [(Key, &str); 10] = [
    (Key::Monitors, "monitors"),
    (Key::MaxEntries, "max_entries"),
    (Key::MaxBytes, "max_bytes"),
    (Key::Strict, "strict"),
    (Key::Background, "background"),
    (Key::TrustFiles, "trust_files"),
    (Key::Rights, "rights"),
    (Key::Fork, "fork"),
    (Key::HugePages, "huge_pages"),
    (Key::WholeAllocations, "whole_allocations"),
];

/// The default of `max_entries` where the registrar declares nothing.
const MAX_ENTRIES: usize = 16384;
/// The words for an option that is off, and for one that is on.
const RIGHTS: [&str; 2] = ["exact", "any"];
const FORK: [&str; 2] = ["keep", "unpin"];
/// Leaves an option to what the registrar declares.
const AUTO: &str = "auto";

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

/// One option of a [`Config`] as it stands.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    config: &'a Config,
    key: Key,
}

impl Setting<'_> {
    /// Its name.
    pub fn key(self) -> &'static str {
        KEYS[self.key as usize].1
    }

    /// Its value, in a form that [`Config::with_options`] reads. One that is left to the registrar
    /// is `auto`, except in the [config of an open cache](crate::Cache::config).
    pub fn value(self) -> impl Display {
        let config = self.config;
        let is_open = move |is_unset: bool| is_unset && config.declared.is_none();
        fmt::from_fn(move |f| match self.key {
            Key::Monitors => config.monitors.fmt(f),
            Key::MaxEntries if is_open(config.max_entries.is_none()) => f.write_str(AUTO),
            Key::Rights if is_open(config.rights_nest.is_none()) => f.write_str(AUTO),
            Key::Fork if is_open(config.unpins_at_fork.is_none()) => f.write_str(AUTO),
            Key::WholeAllocations if is_open(config.whole_allocations.is_none()) => {
                f.write_str(AUTO)
            }
            Key::WholeAllocations => f.write_str(config.whole_allocations().name()),
            Key::MaxEntries => quantity::show_count(f, config.max_entries()),
            Key::Rights => f.write_str(RIGHTS[usize::from(config.rights_nest())]),
            Key::Fork => f.write_str(FORK[usize::from(config.unpins_at_fork())]),
            Key::MaxBytes => {
                let (bytes, weight) = config.byte_limit();
                quantity::show_size(f, bytes / weight)
            }
            Key::Strict => quantity::show_switch(f, config.strict),
            Key::Background => quantity::show_switch(f, config.background),
            Key::TrustFiles => quantity::show_switch(f, config.trust_files),
            Key::HugePages if config.huge_pages == Scope::Shared => f.write_str("shared"),
            Key::HugePages => quantity::show_switch(f, config.huge_pages != Scope::Off),
        })
    }

    /// What set it.
    pub fn source(self) -> Source {
        self.config.sources[self.key as usize]
    }
}

/// The options of a cache.
///
/// | key | values | default |
/// |---|---|---|
/// | `monitors` | names joined by `+`, `auto` or `none` | `auto` |
/// | `max_entries` | a count, `inf` or `auto` | `auto` |
/// | `max_bytes` | `512M`, `4GiB`, `1.5g`, a byte count, or `inf` | see [`with_max_bytes`](Self::with_max_bytes) |
/// | `strict` | `on` or `off` | `off` |
/// | `background` | `on` or `off` | `on` |
/// | `trust_files` | `on` or `off` | `off` |
/// | `rights` | `exact`; `any`, under which an entry also serves requests for fewer rights; or `auto` | `auto` |
/// | `fork` | `keep`; `unpin`, which deregisters idle entries before each fork; or `auto` | `auto` |
/// | `huge_pages` | `on`, which backs untouched memory with huge pages before it is pinned; `shared`, which extends that to all shared memory; or `off` | `on` |
/// | `whole_allocations` | `on`, which registers a device allocation for any slice of it; `local`, which does so except for remote rights; `off`; or `auto` | `auto` |
///
/// The options that are `auto` by default, except `monitors`, follow the registrar's [`Capabilities`].
/// If it declares none, that gives `rights=exact`, `fork=keep`, `whole_allocations=local` and `max_entries=16384`.
///
/// ```
/// let config = mrcache::Config::from_env()?.with_options("max_bytes = 4 GB, strict = on")?;
/// # Ok::<(), mrcache::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    monitors: Choice,
    max_entries: Option<usize>,
    max_bytes: Option<usize>,
    strict: bool,
    background: bool,
    trust_files: bool,
    rights_nest: Option<bool>,
    unpins_at_fork: Option<bool>,
    huge_pages: Scope,
    whole_allocations: Option<WholeAllocations>,
    /// What the registrar has declared, once there is one.
    declared: Option<Capabilities>,
    sources: [Source; KEYS.len()],
}

/// The defaults, without the environment.
impl Default for Config {
    fn default() -> Self {
        Self {
            monitors: Choice::default(),
            max_entries: None,
            max_bytes: None,
            strict: false,
            background: true,
            trust_files: false,
            rights_nest: None,
            unpins_at_fork: None,
            huge_pages: Scope::Allowed,
            whole_allocations: None,
            declared: None,
            sources: [Source::Default; KEYS.len()],
        }
    }
}

impl Config {
    /// The defaults, overridden by the `MRCACHE_<KEY>` variables that are not empty.
    ///
    /// Build systems and module files export variables with the same prefix, such as
    /// `MRCACHE_CFLAGS`. So one that names no option is an error only if it is close to a key.
    pub fn from_env() -> Result<Self, Error> {
        let mut config = Self::default();
        environment::for_each_of_ours(|name, key, value| {
            // Many words are a letter away from a short key, so there the value must fit it too.
            let is_meant = |near: &str| match near.len() {
                ..=4 => Self::default().set(near, value, Source::Environment, "").is_ok(),
                _ => !spelling::is_for_a_build(value),
            };
            let is_slip = || key_near(key).is_some_and(is_meant);
            if key_named(key).is_none() && !is_slip() {
                mrcache_log::debug!(name, "the variable is no option, and is ignored");
                return Ok(());
            }
            let place = format_args!("environment variable {}: ", quote(name));
            config.set(key, value, Source::Environment, place)
        })?;
        Ok(config)
    }

    /// Applies `key=value,key=value`. A semicolon or a new line may stand for a comma. Letter case
    /// and spaces do not matter, except inside a number. The last value wins.
    ///
    /// `key?=value` is a default: it applies only if nothing has set that option. With it a library
    /// ranks its own choices below its user's variables.
    ///
    /// ```
    /// let config = mrcache::Config::from_env()?.with_options("max_bytes ?= 4G, rights ?= any")?;
    /// # Ok::<(), mrcache::Error>(())
    /// ```
    pub fn with_options(mut self, options: &str) -> Result<Self, Error> {
        for option in options.split([',', ';', '\n']).filter(|it| !spelling::trimmed(it).is_empty())
        {
            let (key, value) = option.split_once('=').ok_or_else(|| {
                bad_option(format_args!(
                    "{} is not of the form key=value; {}",
                    quote(option),
                    list_keys()
                ))
            })?;
            let default_for = spelling::trimmed(key).strip_suffix('?');
            let key = default_for.unwrap_or(key);
            let is_set = |(key, _): (Key, _)| self.sources[key as usize] != Source::Default;
            if default_for.is_some() && key_named(key).is_some_and(is_set) {
                // A bad default is refused even so, or it would fail only for some users.
                Self::default().set(key, value, Source::Code, "")?;
            } else {
                self.set(key, value, Source::Code, "")?;
            }
        }
        Ok(self)
    }

    /// Chooses the monitors: names joined by `+`, `auto`, or `none`, which caches nothing.
    ///
    /// `auto` runs what this process needs, and serves uncached what that cannot cover. Named
    /// monitors are trusted to hear every change, and one that cannot start is an error.
    pub fn with_monitors(mut self, monitors: &str) -> Result<Self, Error> {
        self.set("monitors", monitors, Source::Code, "")?;
        Ok(self)
    }

    /// Bounds the number of idle entries. `usize::MAX` means no bound. With 0, a registration is
    /// shared while it is held, and ends at its last release.
    pub fn with_max_entries(self, max_entries: usize) -> Self {
        Self { max_entries: Some(max_entries), ..self }.set_by_code(Key::MaxEntries)
    }

    /// Bounds the bytes that are pinned and that no handle holds. `usize::MAX` means no bound.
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

    /// Vouches that no mapped file or shared memory is truncated, punched, or discarded through
    /// another mapping, by any process. Such memory is then cached with no check on a hit.
    pub fn with_trust_files(self, trust_files: bool) -> Self {
        Self { trust_files, ..self }.set_by_code(Key::TrustFiles)
    }

    /// Whether `strict` is on.
    pub fn is_strict(&self) -> bool {
        self.strict
    }

    /// Starts the monitors that these settings choose, for a feed that serves another cache.
    #[doc(hidden)]
    pub fn start_watcher(&self) -> Result<mrcache_watch::Watcher, mrcache_watch::Error> {
        mrcache_watch::Watcher::start(&self.monitors, self.strict, self.trust_files)
    }

    pub(crate) fn monitors(&self) -> &Choice {
        &self.monitors
    }

    pub(crate) fn max_entries(&self) -> usize {
        self.max_entries.or(self.declared().most()).unwrap_or(MAX_ENTRIES)
    }

    /// The bound on bytes, and how many times each byte counts against it.
    pub(crate) fn byte_limit(&self) -> (usize, usize) {
        self.max_bytes.map_or_else(|| shared_limit(self.declared().charges()), |bytes| (bytes, 1))
    }

    /// Whether that bound is the one that caches share by default.
    pub(crate) fn shares_byte_limit(&self) -> bool {
        self.max_bytes.is_none()
    }

    pub(crate) fn rights_nest(&self) -> bool {
        self.rights_nest.unwrap_or(self.declared().has_nested_rights())
    }

    pub(crate) fn unpins_at_fork(&self) -> bool {
        self.unpins_at_fork.unwrap_or(self.declared().unpins_at_fork())
    }

    pub(crate) fn whole_allocations(&self) -> WholeAllocations {
        self.whole_allocations.unwrap_or(match self.declared().has_wide_remote_rights() {
            true => WholeAllocations::On,
            false => WholeAllocations::Local,
        })
    }

    #[inline]
    pub(crate) fn declared(&self) -> Capabilities {
        self.declared.unwrap_or_default()
    }

    /// Takes the defaults that a registrar declares.
    pub(crate) fn with_declared(self, declared: Capabilities) -> Result<Self, Error> {
        match declared.unit() {
            unit if unit.is_power_of_two() => Ok(Self { declared: Some(declared), ..self }),
            unit => Err(bad_option(format_args!(
                "the registrar declares an alignment of {unit} bytes, which is no power of two"
            ))),
        }
    }

    pub(crate) fn huge_pages(&self) -> Scope {
        self.huge_pages
    }

    pub(crate) fn trusts_files(&self) -> bool {
        self.trust_files
    }

    /// Whether `background` is on.
    pub fn has_background(&self) -> bool {
        self.background
    }

    /// Every option, with its value and its source.
    pub fn settings(&self) -> impl Iterator<Item = Setting<'_>> {
        KEYS.into_iter().map(|(key, _)| Setting { config: self, key })
    }

    fn set_by_code(mut self, key: Key) -> Self {
        self.note_source(key, Source::Code);
        self
    }

    fn note_source(&mut self, key: Key, source: Source) {
        let before = mem::replace(&mut self.sources[key as usize], source);
        if (before, source) == (Source::Environment, Source::Code) {
            let option = KEYS[key as usize].1;
            mrcache_log::warn!(option, "the program overrides this option's MRCACHE_ variable");
        }
    }

    /// `place` goes before the text of an error.
    fn set(
        &mut self,
        typed_key: &str,
        typed_value: &str,
        source: Source,
        place: impl Display,
    ) -> Result<(), Error> {
        let (key, name) = key_named(typed_key).ok_or_else(|| {
            let guess = fmt::from_fn(|f| match key_near(typed_key) {
                Some(near) => write!(f, " (is `{near}` meant?)"),
                None => Ok(()),
            });
            let typed = quote(typed_key);
            bad_option(format_args!("{place}unknown option {typed}{guess}; {}", list_keys()))
        })?;
        let value =
            fmt::from_fn(|f| spelling::normalised(typed_value).try_for_each(|c| f.write_char(c)));
        let value = heap::string(value).map_err(Error::no_memory)?;
        let bad = |allowed: &dyn Display| {
            bad_option(format_args!(
                "{place}bad value {} for `{name}`: expected {allowed}",
                quote(typed_value)
            ))
        };
        let either = |[off, on]: [&str; 2]| match value.as_str() {
            AUTO => Ok(None),
            word if word == off || word == on => Ok(Some(word == on)),
            _ => Err(bad(&format_args!("`{off}`, `{on}` or `{AUTO}`"))),
        };
        match key {
            Key::Monitors => {
                self.monitors = Choice::parse(&value).map_err(|allowed| bad(&allowed))?
            }
            Key::MaxEntries if value == AUTO => self.max_entries = None,
            Key::MaxBytes if value == AUTO => self.max_bytes = None,
            Key::WholeAllocations if value == AUTO => self.whole_allocations = None,
            Key::WholeAllocations => {
                let parsed = WholeAllocations::parse(&value);
                self.whole_allocations =
                    Some(parsed.ok_or_else(|| bad(&WholeAllocations::ALLOWED))?)
            }
            Key::Rights => self.rights_nest = either(RIGHTS)?,
            Key::Fork => self.unpins_at_fork = either(FORK)?,
            Key::MaxEntries => {
                self.max_entries =
                    Some(quantity::count(typed_value).ok_or_else(|| bad(&quantity::COUNT))?)
            }
            Key::MaxBytes => {
                self.max_bytes =
                    Some(quantity::size(typed_value).ok_or_else(|| bad(&quantity::SIZE))?)
            }
            Key::Strict => {
                self.strict = quantity::switch(&value).ok_or_else(|| bad(&quantity::SWITCH))?
            }
            Key::TrustFiles => {
                self.trust_files = quantity::switch(&value).ok_or_else(|| bad(&quantity::SWITCH))?
            }
            Key::HugePages => {
                self.huge_pages = match (value.as_str(), quantity::switch(&value)) {
                    ("shared", _) => Scope::Shared,
                    (AUTO, _) | (_, Some(true)) => Scope::Allowed,
                    (_, Some(false)) => Scope::Off,
                    _ => return Err(bad(&"`on`, `off` or `shared`")),
                }
            }
            Key::Background => {
                self.background = quantity::switch(&value).ok_or_else(|| bad(&quantity::SWITCH))?
            }
        }
        self.note_source(key, source);
        Ok(())
    }
}

/// Every option, in the form that [`Config::with_options`] reads.
impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = |it| fmt::from_fn(move |f| write!(f, "{}={}", Setting::key(it), it.value()));
        joined(|| self.settings().map(pair), ",").fmt(f)
    }
}

fn key_named(typed: &str) -> Option<(Key, &'static str)> {
    KEYS.into_iter().find(|(_, name)| spelling::is_key(typed, name))
}

fn key_near(typed: &str) -> Option<&'static str> {
    KEYS.into_iter().map(|(_, name)| name).find(|name| spelling::is_near(typed, name))
}

fn list_keys() -> impl Display {
    fmt::from_fn(|f| write!(f, "the options are {}", joined(|| KEYS.map(|(_, name)| name), ", ")))
}

/// The user's text for a message, cut short and with anything invisible spelled out.
fn quote(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        let mut chars = text.trim().chars();
        f.write_char('`')?;
        chars.by_ref().take(64).try_for_each(|c| c.escape_debug().fmt(f))?;
        f.write_str(if chars.next().is_some() { "...`" } else { "`" })
    })
}

fn bad_option(message: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::BadOption, heap::text(message))
}
