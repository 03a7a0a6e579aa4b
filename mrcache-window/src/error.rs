//! What can go wrong, in a form that can travel to the other ranks.

use mrcache_process::heap::{self, NoMemory};
use mrcache_process::panic_message;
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
    BadArgument = 1,
    /// The system denied the window or its cache memory, or a thread.
    System = 2,
    /// The window, or the registrar, belongs to the process that this one was forked from.
    Forked = 3,
    /// The registrar refused, and part of the range is not mapped.
    Unmapped = 4,
    /// The registrar refused, and the memory is read-only or inaccessible.
    Protected = 5,
    /// The memory migrates between host and device.
    ManagedMemory = 6,
    /// The memory is not of the stated kind, or its driver cannot answer.
    Device = 7,
    /// Pinning would exceed `RLIMIT_MEMLOCK`.
    LockLimit = 8,
    /// The registrar is out of memory or slots.
    RegistrarFull = 9,
    /// Registering or deregistering failed for another reason.
    RegistrarFailed = 10,
    /// The registrar or the key function panicked.
    Panicked = 11,
    /// The ranks made different collective calls, or freed different windows.
    Mismatch = 12,
    /// A call to the [`Group`](crate::Group) failed. Only this rank may know.
    Group = 13,
    /// A one-sided read failed.
    Read = 14,
    /// No region is attached at the address.
    NotAttached = 15,
    /// The range runs past the end of its region or window.
    OutOfRange = 16,
    /// The range overlaps an attached region.
    Overlap = 17,
    /// The table holds as many regions as it can.
    TableFull = 18,
    /// The target stayed in the middle of an update until the timeout.
    Busy = 19,
    /// The target's table is damaged, or gone.
    CorruptTable = 20,
    /// The target's table has a version that this release cannot read.
    NewerTable = 21,
}

/// What failed, where, and why. After a collective call it is equal on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    rank: Option<usize>,
    errno: Option<i32>,
    message: Cow<'static, str>,
}

impl Error {
    /// An error of the embedder's own: for [`agree`](crate::agree), or from a
    /// [`Group`](crate::Group) or a [`RemoteRead`](crate::RemoteRead).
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

    /// The text is lost if there is no memory for it.
    pub(crate) fn text(kind: ErrorKind, message: fmt::Arguments) -> Self {
        Self::new(kind, heap::text(message))
    }

    /// The failure of `what`, which this one caused.
    pub(crate) fn within(self, kind: ErrorKind, what: impl fmt::Display) -> Self {
        Self { errno: self.errno, ..Self::text(kind, format_args!("{what}: {self}")) }
    }

    pub(crate) fn on(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }
}

/// The words in which an error travels: whether every rank has room for its text, its kind, its
/// `errno`, its text's length, and the text. A rank that has no say in one gives `i64::MAX`.
pub(crate) struct Report {
    words: [i64; REPORT_WORDS],
    room: String,
}

const TEXT_BYTES: usize = 488;
const REPORT_WORDS: usize = 4 + TEXT_BYTES / 8;

impl Report {
    /// This rank's part. One rank has the error.
    pub fn new(error: Option<&Error>) -> Self {
        let (mut words, mut room) = ([i64::MAX; REPORT_WORDS], String::new());
        let [has_room, kind, errno, len, text @ ..] = &mut words;
        *has_room = room.try_reserve_exact(TEXT_BYTES).is_ok().into();
        if let Some(error) = error {
            let (mut bytes, kept) =
                ([0; TEXT_BYTES], error.message.floor_char_boundary(TEXT_BYTES));
            bytes[..kept].copy_from_slice(&error.message.as_bytes()[..kept]);
            *text = std::array::from_fn(|index| i64::from_le_bytes(bytes.as_chunks().0[index]));
            (*kind, *len) = (error.kind as i64, kept as i64);
            *errno = error.errno.map_or(i64::MIN, i64::from);
        }
        Self { words, room }
    }

    /// The words that the ranks reduce.
    pub fn words(&mut self) -> &mut [i64] {
        &mut self.words
    }

    /// The error, once the words are reduced. It is the same on every rank, and allocates nothing.
    pub fn into_error(mut self) -> Error {
        let [has_room, kind, errno, len, text @ ..] = self.words;
        let message = if has_room == 1 && self.room.capacity() >= TEXT_BYTES {
            let bytes = text.map(i64::to_le_bytes);
            let bytes = &bytes.as_flattened()[..TEXT_BYTES.min(len as usize)];
            self.room.push_str(bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()));
            Cow::Owned(self.room)
        } else {
            Cow::Borrowed("(a rank has no memory to describe the failure)")
        };
        Error { errno: errno.try_into().ok(), ..Error::new(ErrorKind::from_code(kind), message) }
    }
}

impl From<mrcache::Error> for Error {
    fn from(error: mrcache::Error) -> Self {
        use mrcache::ErrorKind as Cache;
        let kind = match error.kind() {
            Cache::ZeroLength | Cache::RangeWraps | Cache::NullAddress | Cache::BadOption => {
                ErrorKind::BadArgument
            }
            Cache::System | Cache::MonitorUnavailable => ErrorKind::System,
            Cache::Forked => ErrorKind::Forked,
            Cache::Unmapped => ErrorKind::Unmapped,
            Cache::Protected => ErrorKind::Protected,
            Cache::ManagedMemory => ErrorKind::ManagedMemory,
            Cache::Device => ErrorKind::Device,
            Cache::LockLimit => ErrorKind::LockLimit,
            Cache::RegistrarFull => ErrorKind::RegistrarFull,
            Cache::RegistrarPanicked => ErrorKind::Panicked,
            _ => ErrorKind::RegistrarFailed,
        };
        Self { errno: error.errno(), ..Self::new(kind, heap::text(error)) }
    }
}

/// Keeps the `errno` and the text, as [`ErrorKind::Other`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let message = heap::text(heap::shown(&error));
        Self { errno: error.raw_os_error(), ..Self::new(ErrorKind::Other, message) }
    }
}

#[doc(hidden)]
impl From<NoMemory> for Error {
    fn from(_: NoMemory) -> Self {
        let message = "the process is out of memory";
        Self { errno: Some(libc::ENOMEM), ..Self::new(ErrorKind::System, message) }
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
        let text = panic_message(&*panic).unwrap_or("no message");
        Err(Error::text(ErrorKind::Panicked, format_args!("a callback panicked: {text}")))
    })
}
