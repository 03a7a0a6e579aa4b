//! Reading a text file line by line, with buffers that suit a small stack. Safe on the event path:
//! it does not allocate, lock or panic. It may change `errno`.

use super::kernel::RawFile;
use std::ffi::CStr;
use std::io;
use std::ops::ControlFlow;

/// Visits each line of a file without its newline, until `visit` breaks. A line is cut short after
/// `LONGEST` bytes, or at a byte that is not UTF-8.
pub fn for_each_line<const LONGEST: usize>(
    path: &CStr,
    mut visit: impl FnMut(&str) -> ControlFlow<()>,
) -> io::Result<()> {
    let file = RawFile::open(path)?;
    split_lines::<LONGEST>(
        |buffer| file.read(buffer),
        |line| Ok(visit(line.utf8_chunks().next().map_or("", |chunk| chunk.valid()))),
    )
}

/// The size in bytes that a file of the kernel gives on a line such as `VmPin:  12 kB`.
pub fn size_in_file(path: &CStr, label: &str) -> Option<usize> {
    let mut kib = None;
    let look = |line: &str| {
        let Some(rest) = line.strip_prefix(label) else { return ControlFlow::Continue(()) };
        kib = rest.trim_end_matches("kB").trim().parse::<usize>().ok();
        ControlFlow::Break(())
    };
    for_each_line::<64>(path, look).ok()?;
    kib?.checked_mul(1024)
}

/// Visits the lines of what `read` yields. A last line without its newline is an error.
pub(super) fn split_lines<const LONGEST: usize>(
    mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    mut visit: impl FnMut(&[u8]) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    let (mut chunk, mut line, mut used) = ([0_u8; 1024], [0_u8; LONGEST], 0);
    loop {
        let count = match read(&mut chunk) {
            Ok(0) if used == 0 => return Ok(()),
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        for &byte in chunk.iter().take(count) {
            if byte == b'\n' {
                if visit(line.get(..used).unwrap_or_default())?.is_break() {
                    return Ok(());
                }
                used = 0;
            } else if let Some(place) = line.get_mut(used) {
                *place = byte;
                used += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CString;

    #[test]
    fn a_size_is_found_after_lines_of_any_length() {
        let path = testkit::scratch_dir("size-in-file").join("status");
        std::fs::write(&path, format!("Groups:{}\nVmPin:\t  12 kB\n", " 1000".repeat(9000)))
            .unwrap();
        let path = CString::new(path.to_str().unwrap()).unwrap();
        assert_eq!(size_in_file(&path, "VmPin:"), Some(12 << 10));
        assert_eq!(size_in_file(&path, "VmLck:"), None);
    }
}
