//! What a survey makes of x86-64 code other than libc's.

use crate::arch::call::Effect;
use crate::arch::findings::{Findings, Function};
use crate::arch::survey;

#[derive(Debug, PartialEq)]
enum Verdict {
    Harmless,
    /// The first choice is to put the jump at this offset.
    Patched(usize),
    Blind(Effect),
}
use Verdict::{Blind, Harmless, Patched};

/// Each is one whole function. Number 0x0b is `munmap`, 0x1c `madvise`, 0xca `futex` and 0x3c `exit`.
const FUNCTIONS: &[(&str, &str, Verdict)] = &[
    ("a plain call", "b80b000000 0f05 c3", Patched(0)),
    ("another call", "b8ca000000 0f05 c3", Harmless),
    ("a number that a register keeps through a loop", "41b8ca000000 4c89c0 0f05 75f9 c3", Harmless),
    ("a hooked one that is kept so", "41b80b000000 4c89c0 0f05 75f9 c3", Patched(6)),
    ("a number from the caller", "4889f8 0f05 c3", Patched(0)),
    ("a result used as a number", "b8ca000000 0f05 4889c7 0f05 c3", Patched(7)),
    ("a choice of numbers", "b8ca000000 b90b000000 0f44c1 0f05 c3", Patched(5)),
    (
        "two paths that join at the call",
        "b8ca000000 7405 b81c000000 0f05 c3",
        Blind(Effect::Discards),
    ),
    ("only short instructions", "89f8 0f05 c3", Blind(Effect::Anything)),
    ("a thread's end", "b80b000000 0f05 b83c000000 0f05", Blind(Effect::Anything)),
    (
        "a static program's start",
        "be0c000000 31ff 89f0 0f05 4889c2 488d3c18 89f0 0f05 c3",
        Patched(0),
    ),
    ("bytes inside a constant", "b90f050000 c3", Harmless),
    ("data after the return", "c3 b80b000000 0f05 c3", Blind(Effect::Anything)),
];

fn bytes(hex: &str) -> Vec<u8> {
    let hex = hex.replace(' ', "");
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn search(code: &[u8], is_function: bool) -> Findings {
    let function =
        |_| is_function.then_some(Function { code: 0..code.len(), has_landing_pads: false });
    survey(code, 0..code.len(), &function).unwrap()
}

fn verdict(findings: &Findings) -> Verdict {
    match (findings.unpatchable(), findings.sites().first()) {
        (Some((effect, _)), _) => Blind(effect),
        (None, Some(site)) => Patched(site.at),
        (None, None) => Harmless,
    }
}

#[test]
fn a_call_in_a_function_is_patched_unless_it_is_harmless_or_cannot_be() {
    for (name, code, expected) in FUNCTIONS {
        assert_eq!(verdict(&search(&bytes(code), true)), *expected, "{name}");
    }
}

#[test]
fn outside_a_function_nothing_is_patched_and_no_call_is_overlooked() {
    let padding = "4889e5 4883ec20 31c0 90".repeat(30);
    for (name, code, expected) in FUNCTIONS.iter().filter(|it| it.2 != Harmless) {
        let findings = search(&bytes(&format!("{padding} c3 {code} {padding}")), false);
        assert!(
            findings.sites().is_empty() && findings.unpatchable().is_some(),
            "{name}: {expected:?}"
        );
    }
}

#[test]
fn random_bytes_are_never_patched() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut data = [0; 2048];
        random.fill(&mut data);
        data[random.usize(512..1024)..][..7].copy_from_slice(&bytes("b80b000000 0f05"));
        assert_eq!(search(&data, true).sites(), []);
    }
}

#[test]
fn a_call_is_found_once_wherever_a_step_ends() {
    let code = bytes("90 b80b000000 0f05 c3");
    let function = |_| Some(Function { code: 0..code.len(), has_landing_pads: false });
    for end in 0..=code.len() {
        let found = [0..end, end..code.len()].map(|part| survey(&code, part, &function).unwrap());
        assert_eq!(found.iter().map(|it| it.sites().len()).sum::<usize>(), 1, "{end}");
    }
}
