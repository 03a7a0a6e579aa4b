//! Allocations that can fail. `std`'s usual ones abort the process instead, so the library's
//! crates allocate only through these. Not for the event path.

use std::alloc::{self, Layout};
use std::borrow::Cow;
use std::collections::TryReserveError;
use std::ffi::CStr;
use std::fmt::{self, Write};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// The allocator has refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoMemory;

impl From<TryReserveError> for NoMemory {
    fn from(_: TryReserveError) -> Self {
        Self
    }
}

impl From<NoMemory> for io::Error {
    fn from(_: NoMemory) -> Self {
        Self::from_raw_os_error(libc::ENOMEM)
    }
}

/// `Box::new_uninit`, for a value that must not be made unless there is room for it.
pub fn room<T>() -> Result<Box<MaybeUninit<T>>, NoMemory> {
    if size_of::<T>() == 0 {
        return Ok(Box::new_uninit());
    }
    // SAFETY: the size is not zero, and the layout is the one with which the box will free it.
    unsafe {
        let memory = alloc::alloc(Layout::new::<T>());
        if memory.is_null() { Err(NoMemory) } else { Ok(Box::from_raw(memory.cast())) }
    }
}

/// `Box::new`.
pub fn boxed<T>(value: T) -> Result<Box<T>, NoMemory> {
    Ok(Box::write(room()?, value))
}

/// `Arc::new`, which has no stable form that can fail. So this first asks for a block of the same
/// size and gives it back, and allocators hand out the latest such block again. That turns an
/// exhausted heap into an error, but promises nothing: it is not for `acquire` or a release.
pub fn arc<T>(value: T) -> Result<Arc<T>, NoMemory> {
    drop(std::hint::black_box(room::<([usize; 2], T)>()?));
    Ok(Arc::new(value))
}

/// `Vec::push`.
pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<(), NoMemory> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}

/// `Vec::extend`.
pub fn extend<T>(items: &mut Vec<T>, more: impl IntoIterator<Item = T>) -> Result<(), NoMemory> {
    let mut more = more.into_iter();
    items.try_reserve(more.size_hint().0)?;
    more.try_for_each(|item| push(items, item))
}

/// `Iterator::collect`.
pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>, NoMemory> {
    let mut all = Vec::new();
    extend(&mut all, items)?;
    Ok(all)
}

/// `vec![item; len]`.
pub fn filled<T: Copy>(item: T, len: usize) -> Result<Vec<T>, NoMemory> {
    let mut all = Vec::new();
    all.try_reserve_exact(len)?;
    all.resize(len, item);
    Ok(all)
}

/// `ToString::to_string`.
pub fn string(value: impl fmt::Display) -> Result<String, NoMemory> {
    struct Growing(String);
    impl Write for Growing {
        fn write_str(&mut self, more: &str) -> fmt::Result {
            self.0.try_reserve(more.len()).map_err(|_| fmt::Error)?;
            self.0.write_str(more)
        }
    }
    let mut text = Growing(String::new());
    write!(text, "{value}").map_err(|_| NoMemory)?;
    Ok(text.0)
}

/// The text of an error, as in `text(format_args!(..))`. Without memory it says just that.
pub fn text(value: impl fmt::Display) -> Cow<'static, str> {
    string(value).map_or(Cow::Borrowed("(there is no memory to describe the failure)"), Cow::Owned)
}

/// Shows the items with `separator` between them, as `join` would.
pub fn joined<I>(items: impl Fn() -> I, separator: &str) -> impl fmt::Display
where
    I: IntoIterator<Item: fmt::Display>,
{
    fmt::from_fn(move |f| {
        let before = |at: usize| if at == 0 { "" } else { separator };
        items().into_iter().enumerate().try_for_each(|(at, item)| write!(f, "{}{item}", before(at)))
    })
}

/// Shows an `io::Error` as it would show itself, which it cannot do without allocating.
pub fn shown(error: &io::Error) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let Some(errno) = error.raw_os_error() else { return write!(f, "{error}") };
        let mut buffer = [0_u8; 128];
        // SAFETY: it writes no more than the length, which leaves the last zero alone.
        unsafe { libc::strerror_r(errno, buffer.as_mut_ptr().cast(), buffer.len() - 1) };
        let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
        let text = text.to_bytes().utf8_chunks().next().map_or("", |chunk| chunk.valid());
        write!(f, "{text} (os error {errno})")
    })
}
