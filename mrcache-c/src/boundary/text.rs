//! Making C strings without allocating.

use std::ffi::c_char;
use std::fmt::{self, Display, Write};

/// Writes as many of the first characters of `text` as fit, and a zero. Returns the size that all
/// of it needs.
///
/// # Safety
/// `buffer` is writable for `size` bytes.
pub(crate) unsafe fn write_cut(buffer: *mut c_char, size: usize, text: &dyn Display) -> usize {
    struct Filling {
        next: *mut u8,
        room: usize,
        needed: usize,
    }
    impl Write for Filling {
        fn write_str(&mut self, more: &str) -> fmt::Result {
            let len = more.floor_char_boundary(self.room);
            // SAFETY: `room` bytes are left at `next`.
            unsafe { self.next.copy_from_nonoverlapping(more.as_ptr(), len) };
            self.next = self.next.wrapping_add(len);
            self.room = if len == more.len() { self.room - len } else { 0 };
            self.needed += more.len();
            Ok(())
        }
    }
    let mut filling = Filling { next: buffer.cast(), room: size.saturating_sub(1), needed: 1 };
    let _ = write!(filling, "{text}"); // Nothing that is shown here fails.
    if size > 0 {
        // SAFETY: one byte was kept out of `room`.
        unsafe { filling.next.write(0) };
    }
    filling.needed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_cut_between_characters_and_nothing_follows_the_cut() {
        let expected: [&[u8]; 6] =
            [b"######", b"\0#####", b"a\0####", b"a\0####", b"a\xc3\xa9\0##", b"a\xc3\xa9z\0#"];
        for (size, expected) in expected.into_iter().enumerate() {
            let (mut buffer, [wide, last]) = ([b'#'; 6], ['é', 'z']);
            let text = format_args!("a{wide}{last}");
            // SAFETY: the buffer is longer than `size`.
            assert_eq!(unsafe { write_cut(buffer.as_mut_ptr().cast(), size, &text) }, 5);
            assert_eq!(buffer, expected);
        }
    }
}
