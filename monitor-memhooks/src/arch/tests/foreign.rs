//! What a survey makes of x86-64 code other than libc's.

use super::Bytes;
use crate::arch::Origin;
use crate::arch::call::Effect;
use crate::arch::findings::Findings;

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
    ("a jump that may enter anywhere", "ffe1 b81c000000 0f05 c3", Blind(Effect::Anything)),
    (
        "one that may pass a harmless number by",
        "ffe0 41b8ca000000 4c89c0 0f05 c3",
        Blind(Effect::Anything),
    ),
    ("one on the number itself", "ff24fd00000000 4889f8 0f05 c3", Blind(Effect::Anything)),
    ("one that cannot bring a number", "ffe0 b8ca000000 0f05 c3", Harmless),
    ("a tail call after an epilogue", "53 488d0d00010000 b81c000000 0f05 5b ffe0", Patched(8)),
    ("one in a function that names no address", "b81c000000 0f05 ffe0", Patched(0)),
    ("a computed `goto`", "488d0d00010000 b81c000000 0f05 ff24f9", Blind(Effect::Anything)),
    (
        "one to a label at a fixed address",
        "ba0a000000 b81c000000 0f05 ffe2",
        Blind(Effect::Anything),
    ),
    (
        "one through a variable",
        "488d050d000000 7406 ff2500010000 b81c000000 0f05 c3",
        Blind(Effect::Anything),
    ),
    (
        "one that follows a `pop`",
        "488d0d08000000 6a01 5a b81c000000 0f05 ffe1",
        Blind(Effect::Anything),
    ),
    (
        "one through a retpoline",
        "488d050c000000 7405 e900010000 b81c000000 0f05 c3",
        Blind(Effect::Anything),
    ),
    (
        "one through a retpoline of its own",
        "488d0518000000 7411 e807000000 f390 0faee8 ebf9 48890424 c3 b81c000000 0f05 c3",
        Blind(Effect::Anything),
    ),
    ("a tail call through a variable", "488d0d00010000 b81c000000 0f05 ff2500010000", Patched(7)),
    ("bytes inside a constant", "b90f050000 c3", Harmless),
    ("data after the return", "c3 b80b000000 0f05 c3", Blind(Effect::Anything)),
];

fn bytes(hex: &str) -> Vec<u8> {
    let hex = hex.replace(' ', "");
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn search(code: &[u8], is_function: bool) -> Findings {
    Bytes { code, is_function, ..Bytes::default() }.survey(0..code.len())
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
fn rare_instructions_around_a_call_do_not_hide_it() {
    for (rare, expected) in [
        // A load of the large code model, `lodsb`, and a read of a segment register.
        ("48a14040400000000000", Patched(0)),
        ("ac", Blind(Effect::Anything)),
        ("8ce1", Blind(Effect::Anything)),
    ] {
        let code = bytes(&format!("{rare} 4c89c0 0f05 {rare} c3"));
        assert_eq!(verdict(&search(&code, true)), expected, "{rare}");
    }
}

#[test]
fn a_switch_leads_where_its_table_says() {
    // Both have a `ret` at offset 16, the load of a number at 17 and the call at 22.
    let by_distance = "488d0df9000000 486304b9 4801c8 ffe0 c3 b81c000000 0f05 c3";
    let by_address = "909090909090909090 ff24fd00010000 c3 b81c000000 0f05 c3";
    let by_label = "488d0d09000000 486304b9 4801c8 ffe0 c3 b81c000000 0f05 c3";
    // This one names an array by an address that lies inside the table.
    let with_array = "488b14f510010000 90 ff24fd00010000 c3 b81c000000 0f05 c3";
    // A computed `goto`, with its table's address in a register. All its labels have other ways in.
    let by_goto = "b900010000 909090909090 7403 ff24f9 90 b81c000000 0f05 c3";
    let all = "1000000000000000 1100000000000000 1600000000000000";
    for (code, table, expected) in [
        (with_array, all, Blind(Effect::Anything)),
        (by_goto, all, Blind(Effect::Anything)),
        (by_distance, "10ffffff 11ffffff", Patched(17)),
        (by_distance, "19ffffff 10ffffff 11ffffff 12ffffff 16ffffff", Patched(17)),
        (by_distance, "10ffffff 11ffffff 16ffffff", Blind(Effect::Discards)),
        (by_distance, "11ffffff", Blind(Effect::Discards)),
        (by_distance, "", Blind(Effect::Discards)),
        (by_address, "1000000000000000 1100000000000000", Patched(17)),
        (by_address, "1000000000000000 1100000000000000 1600000000000000", Blind(Effect::Anything)),
        (by_label, "10ffffff 11ffffff", Blind(Effect::Discards)),
    ] {
        let (code, constants) = (&bytes(code), &bytes(table));
        let findings =
            Bytes { code, constants, is_function: true, is_go: false }.survey(0..code.len());
        assert_eq!(verdict(&findings), expected, "{table}");
    }
}

#[test]
fn outside_a_function_nothing_is_patched_and_no_call_is_overlooked() {
    let padding = "4889e5 4883ec20 31c0 90".repeat(30);
    for (name, code, expected) in FUNCTIONS
        .iter()
        .filter(|it| it.2 != Harmless && !it.1.contains("b8ca000000 4c89c0 0f05 c3"))
    {
        let findings = search(&bytes(&format!("{padding} c3 {code} {padding}")), false);
        assert!(
            findings.sites().is_empty() && findings.unpatchable().is_some(),
            "{name}: {expected:?}"
        );
    }
}

#[test]
fn gos_calls_are_patched_although_no_table_lists_them() {
    let padding = bytes(&"4889e5 4883ec20 31c0 c3 cc".repeat(30));
    for (code, at) in [
        ("48c7c01c000000 0f05 c3", 0),
        ("488b442408 415c 0f05 4154 c3", 0),
        ("4989f2 4889fa 4889ce 4889df 0f05 483d01f0ffff 7601 c3 c3", 9),
    ] {
        let code = [&padding[..], &bytes(code), &padding].concat();
        let findings = Bytes { code: &code, is_function: false, is_go: true, ..Bytes::default() }
            .survey(0..code.len());
        assert_eq!(verdict(&findings), Patched(padding.len() + at));
        assert_eq!(findings.sites()[0].origin, Origin::Go);
    }
}

#[test]
fn random_bytes_are_never_patched() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut data = [0; 2048];
        random.fill(&mut data);
        data[random.usize(512..1024)..][..7].copy_from_slice(&bytes("b80b000000 0f05"));
        for (is_function, is_go) in [(true, false), (false, true)] {
            assert_eq!(
                Bytes { code: &data, is_function, is_go, ..Bytes::default() }
                    .survey(0..data.len())
                    .sites(),
                []
            );
        }
    }
}

#[test]
fn a_call_is_found_once_wherever_a_step_ends() {
    let code = bytes("90 b80b000000 0f05 c3");
    let function = Bytes { code: &code, is_function: true, ..Bytes::default() };
    for end in 0..=code.len() {
        let found = [0..end, end..code.len()].map(|part| function.survey(part));
        assert_eq!(found.iter().map(|it| it.sites().len()).sum::<usize>(), 1, "{end}");
    }
}
