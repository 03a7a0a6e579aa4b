//! What a survey makes of code other than libc's on aarch64 and ppc64le, where it patches nothing.

use super::Bytes;
use crate::arch::call::Effect;

/// The system call, a return, and a copy of an argument to the register for the call's number.
const WORDS: [u32; 3] = cfg_select! {
    target_arch = "aarch64" => [0xd400_0001, 0xd65f_03c0, 0x2a00_03e8],
    _ => [0x4400_0002, 0x4e80_0020, 0x7c60_1b78],
};

fn load(number: libc::c_long) -> u32 {
    let number = number as u32;
    if cfg!(target_arch = "aarch64") { 0xd280_0008 | number << 5 } else { 0x3800_0000 | number }
}

#[test]
fn a_call_is_a_blind_spot_unless_its_number_is_plainly_harmless() {
    let [call, leave, copy] = WORDS;
    for (lead, expected) in [
        ([leave, load(libc::SYS_futex)], None),
        ([leave, load(libc::SYS_madvise)], Some(Effect::Discards)),
        ([leave, load(libc::SYS_munmap)], Some(Effect::Anything)),
        ([load(libc::SYS_futex), copy], Some(Effect::Anything)),
        ([load(libc::SYS_futex), leave], Some(Effect::Anything)),
    ] {
        let code = [lead[0], lead[1], call, leave].map(u32::to_le_bytes).concat();
        let findings = Bytes { code: &code, is_function: false }.survey(0..code.len());
        assert_eq!(findings.unpatchable().map(|(effect, _)| effect), expected, "{lead:x?}");
        assert_eq!(findings.sites(), []);
    }
}
