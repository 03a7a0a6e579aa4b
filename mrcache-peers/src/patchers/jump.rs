//! Where the jump that a patcher writes at a function's entry leads.

/// The bytes to look at.
pub(super) const LEN: usize = 24;

/// The target, if the `code` at `addr` starts with a jump.
pub(super) fn target(code: &[u8], addr: usize) -> Option<usize> {
    if cfg!(target_arch = "x86_64") {
        x86_64(code, addr)
    } else if cfg!(target_arch = "aarch64") {
        aarch64(code, addr)
    } else {
        None
    }
}

fn x86_64(code: &[u8], addr: usize) -> Option<usize> {
    match code {
        // endbr64
        [0xf3, 0x0f, 0x1e, 0xfa, rest @ ..] => x86_64(rest, addr + 4),
        // jmp, relative
        [0xe9, rest @ ..] => {
            (addr + 5).checked_add_signed(i32::from_le_bytes(*rest.first_chunk()?) as isize)
        }
        // movabs to a register, and a jump to that; or jmp to the address that follows it
        [0x48 | 0x49, 0xb8..=0xbf, rest @ ..] | [0xff, 0x25, 0, 0, 0, 0, rest @ ..] => {
            let (target, next) = rest.split_first_chunk()?;
            let jumps = matches!(next, [0xff, 0xe0..=0xe7, ..] | [0x41, 0xff, 0xe0..=0xe7, ..]);
            (jumps || code[0] == 0xff).then(|| u64::from_le_bytes(*target) as usize)
        }
        _ => None,
    }
}

fn aarch64(code: &[u8], addr: usize) -> Option<usize> {
    let mut value = None;
    for (index, word) in code.as_chunks().0.iter().enumerate() {
        let (word, at) = (u32::from_le_bytes(*word), 4 * index);
        let piece = ((word >> 5 & 0xffff) as usize) << (16 * (word >> 21 & 3));
        match word {
            // nop, bti
            0xd503_201f | 0xd503_245f => {}
            // b
            _ if word >> 26 == 0b101 => {
                return (addr + at).checked_add_signed(((word << 6) as i32 >> 4) as isize);
            }
            // movz, movk, and ldr of a literal
            _ if word >> 23 == 0x1a5 => value = Some(piece),
            _ if word >> 23 == 0x1e5 => value = Some(value? | piece),
            _ if word >> 24 == 0x58 => {
                let literal = code.get(at + 4 * (word >> 5 & 0x7_ffff) as usize..)?;
                value = Some(u64::from_le_bytes(*literal.first_chunk()?) as usize);
            }
            // br
            _ => return value.filter(|_| word & !(0x1f << 5) == 0xd61f_0000),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOOK: usize = 0x7f12_3456_789a;

    #[test]
    fn the_jumps_of_x86_64_are_followed() {
        let hook = (HOOK as u64).to_le_bytes();
        let far = |before: &[u8], after: &[u8]| x86_64(&[before, &hook, after].concat(), 0);
        assert_eq!(far(&[0x48, 0xb8], &[0xff, 0xe0]), Some(HOOK));
        assert_eq!(far(&[0x49, 0xbb], &[0x41, 0xff, 0xe3]), Some(HOOK));
        assert_eq!(far(&[0xff, 0x25, 0, 0, 0, 0], &[]), Some(HOOK));
        assert_eq!(far(&[0x48, 0xb8], &[0x0f, 0x05]), None);
        assert_eq!(x86_64(&[0xf3, 0x0f, 0x1e, 0xfa, 0xe9, 0xf0, 0xff, 0xff, 0xff], 100), Some(93));
        assert_eq!(x86_64(&[0xe9, 1], 0), None);
    }

    #[test]
    fn the_jumps_of_aarch64_are_followed() {
        let follow = |words: &[u32]| {
            aarch64(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(), 4096)
        };
        let moves = [0xd2e0_000f, 0xf2cf_e24f, 0xf2a6_8acf, 0xf28f_134f, 0xd61f_01e0];
        assert_eq!(follow(&moves), Some(HOOK));
        assert_eq!(follow(&[0x5800_004f, 0xd61f_01e0, 0x3456_789a, 0x7f12]), Some(HOOK));
        assert_eq!(follow(&[0xd503_245f, 0x17ff_fffe]), Some(4092));
        assert_eq!(follow(&[0xd280_1ae8, 0xd400_0001]), None);
    }
}
