//! What can go wrong, in a form that can travel to the other ranks.

use std::borrow::Cow;
use std::{error, fmt, io};

/// Declares the kinds, with the numbers by which they travel.
macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        /// The cause of an [`Error`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $name = $code,)*
        }

        impl ErrorKind {
            fn from_code(code: i64) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Other,
                }
            }
        }
    };
}

kinds! {
    /// The embedder's own failure, or one that only a newer release has a kind for.
    Other = 0,
    /// An address, a length, a rank or a setting makes no sense.
    InvalidArgument = 1,
    /// The system denied the window memory.
    OutOfMemory = 2,
    /// Pinning would exceed `RLIMIT_MEMLOCK`.
    LockLimit = 3,
    /// The registrar is out of memory or slots.
    RegistrarFull = 4,
    /// Registering or deregistering failed for another reason.
    Registration = 5,
    /// The registrar or the key function panicked.
    Panicked = 6,
    /// The ranks made different collective calls, or freed different windows.
    Mismatch = 7,
    /// A call to the [`Group`](crate::Group) failed. Only this rank may know.
    Group = 8,
    /// A one-sided read failed.
    Read = 9,
    /// No region is attached at the address.
    NotAttached = 10,
    /// The range runs past the end of its region or window.
    OutOfRange = 11,
    /// The range overlaps an attached region.
    Overlap = 12,
    /// The table holds as many regions as it can.
    TableFull = 13,
    /// The target stayed in the middle of an update until the timeout.
    Busy = 14,
    /// The target's table is damaged, or gone.
    CorruptTable = 15,
    /// The target's table has a version that this release cannot read.
    NewerTable = 16,
}

/// What failed, where, and why. After a collective call it is equal on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    rank: Option<usize>,
    errno: Option<i32>,
    message: Cow<'static, str>,
}

/// The words in which an error travels: its kind, its `errno`, its text's length, and the text.
pub(crate) const REPORT_WORDS: usize = 64;
const TEXT_BYTES: usize = (REPORT_WORDS - 3) * 8;

impl Error {
    /// An error of the embedder's own, to pass to [`agree`](crate::agree).
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, rank: None, errno: None, message: message.into() }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The lowest rank on which a collective call failed, or the target of a lookup.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    /// The `errno` that the registrar or the system gave there, if any.
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }

    pub(crate) fn io(kind: ErrorKind, what: &str, cause: &io::Error) -> Self {
        Self { errno: cause.raw_os_error(), ..Self::new(kind, format!("{what}: {cause}")) }
    }

    pub(crate) fn on(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    pub(crate) fn to_report(&self) -> [i64; REPORT_WORDS] {
        let len = self.message.floor_char_boundary(TEXT_BYTES);
        let mut text = [0; TEXT_BYTES];
        text[..len].copy_from_slice(&self.message.as_bytes()[..len]);
        std::array::from_fn(|index| match index {
            0 => self.kind as i64,
            1 => self.errno.map_or(i64::MIN, i64::from),
            2 => len as i64,
            _ => i64::from_le_bytes(text.as_chunks().0[index - 3]),
        })
    }

    pub(crate) fn from_report(report: &[i64; REPORT_WORDS]) -> Self {
        let [kind, errno, len, text @ ..] = report;
        let text: Vec<u8> = text.iter().flat_map(|w| w.to_le_bytes()).take(*len as usize).collect();
        let message = String::from_utf8_lossy(&text).into_owned();
        Self { errno: (*errno).try_into().ok(), ..Self::new(ErrorKind::from_code(*kind), message) }
    }
}

impl From<mrcache::Error> for Error {
    fn from(error: mrcache::Error) -> Self {
        use mrcache::ErrorKind as Cache;
        let kind = match error.kind() {
            Cache::ZeroLength | Cache::RangeWraps | Cache::NullAddress => {
                ErrorKind::InvalidArgument
            }
            Cache::System => ErrorKind::OutOfMemory,
            Cache::LockLimit => ErrorKind::LockLimit,
            Cache::RegistrarFull => ErrorKind::RegistrarFull,
            Cache::RegistrarPanicked => ErrorKind::Panicked,
            _ => ErrorKind::Registration,
        };
        Self { errno: error.errno(), ..Self::new(kind, error.to_string()) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.rank {
            write!(f, "rank {rank}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl error::Error for Error {}

/// Runs the embedder's code, and turns a panic into an error.
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::new(ErrorKind::Panicked, format!("a callback panicked: {text}")))
    })
}

/// A buffer whose size a peer or the group's size decides, so that it may be too large.
pub(crate) fn try_zeroed(len: usize, what: &'static str) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::new(ErrorKind::OutOfMemory, what))?;
    bytes.resize(len, 0);
    Ok(bytes)
}
