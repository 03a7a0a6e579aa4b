//! The judge that has the kernel read through an io_uring fixed buffer, into a pipe.

use crate::Judge;
use std::io::{self, Read};
use std::slice;
use uring_reg::{FixedBuffer, Uring};

/// Judges the pins of any [`Uring`] that has its own ring, in a forked child too.
pub struct UringJudge;

impl Judge for UringJudge {
    type Registrar = Uring;

    fn open() -> Result<(Self, Uring), String> {
        Ok((Self, Uring::new().map_err(|why| why.to_string())?))
    }

    fn read(&self, uring: &Uring, key: &FixedBuffer, addr: usize, len: usize) -> Vec<u8> {
        // Even the pipe of a user who is over the limit on pipe memory takes this much.
        const CHUNK: usize = 8192;
        let (mut reader, writer) = io::pipe().expect("a pipe opens");
        let mut seen = vec![0; len];
        let mut done = 0;
        while done < len {
            // SAFETY: callers name bytes that they have borrowed, and only the address is used.
            let rest = unsafe { slice::from_raw_parts((addr + done) as *const u8, len - done) };
            let chunk = &rest[..rest.len().min(CHUNK)];
            let sent = uring.write_fixed(&writer, key, chunk, None).expect("WRITE_FIXED works");
            reader.read_exact(&mut seen[done..][..sent]).expect("the pipe reads");
            done += sent;
        }
        seen
    }
}
