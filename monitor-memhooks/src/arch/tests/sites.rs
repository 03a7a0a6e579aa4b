//! Site finding, on code that is put together or damaged at random.

use super::native::{CASES, FILLER, SYSTEM_CALLS};
use crate::arch::call::Call;
use crate::arch::{self, Origin, SearchError, Site, find_sites};

/// Hexadecimal instructions, and the `at`, `end` and `call` of their sites, or `None` if they
/// are to be refused.
pub(super) type Case =
    (&'static str, &'static str, Option<&'static [(usize, usize, Option<Call>)]>);

/// Words are written as numbers, and x86 instructions in memory order, as objdump prints them.
pub(super) fn assemble(text: &str) -> Vec<u8> {
    let instruction = |digits: &str| {
        let byte = |index| u8::from_str_radix(&digits[index..index + 2], 16).unwrap();
        let mut bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
        if !cfg!(target_arch = "x86_64") {
            bytes.reverse();
        }
        bytes
    };
    text.split_whitespace().flat_map(instruction).collect()
}

fn placed(sites: &[(usize, usize, Option<Call>)], base: usize) -> impl Iterator<Item = Site> {
    sites.iter().map(move |&(at, end, call)| Site {
        at: base + at,
        end: base + end,
        call,
        origin: Origin::Libc,
    })
}

#[test]
fn known_shapes_give_their_sites() {
    for (name, code, sites) in CASES {
        let expected = sites.map(|sites| placed(sites, 0).collect::<Vec<_>>());
        assert_eq!(find_sites(&assemble(code)).ok(), expected, "{name}");
    }
}

#[test]
fn a_search_without_memory_says_so() {
    #[global_allocator]
    static HEAP: testkit::FailingHeap = testkit::FailingHeap;
    testkit::isolated(|| {
        let (_, code, sites) = CASES[1];
        let (code, expected) = (assemble(code), placed(sites.unwrap(), 0).collect::<Vec<_>>());
        let check =
            |found| assert!(found == Err(SearchError::NoMemory) || found == Ok(expected.clone()));
        assert!(testkit::with_each_allocation_failing(|| find_sites(&code), check) > 1);
    });
}

#[test]
fn shapes_are_found_among_any_other_instructions() {
    let filler: Vec<_> = FILLER.split_whitespace().map(assemble).collect();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut code, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            for _ in 0..random.usize(..250) {
                code.extend(random.choice(&filler).unwrap());
            }
            if let (_, shape, Some(sites)) = random.choice(CASES).unwrap() {
                expected.extend(placed(sites, code.len()));
                code.extend(assemble(shape));
            }
        }
        assert_eq!(find_sites(&code), Ok(expected), "seed {seed}");
    }
}

/// `HOOKS_FUZZ_ROUNDS` asks for a longer run.
pub(super) fn rounds() -> u64 {
    std::env::var("HOOKS_FUZZ_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap())
}

#[test]
fn damaged_code_gives_sound_sites_or_a_refusal() {
    let mut corpus: Vec<Vec<u8>> = CASES.iter().map(|case| assemble(case.1)).collect();
    for text in super::texts() {
        let all =
            unsafe { std::slice::from_raw_parts(text.range().start() as _, text.range().len()) };
        let around = |site: &Site| site.at.saturating_sub(600)..all.len().min(site.end + 64);
        corpus.extend(text.sites().iter().map(|(site, _)| all[around(site)].to_vec()));
    }
    let mut found = 0;
    for seed in 0..rounds() {
        let code = mutate(&corpus, &mut fastrand::Rng::with_seed(seed));
        let outcome = std::panic::catch_unwind(|| check(&code));
        found += outcome.unwrap_or_else(|_| panic!("seed {seed}: {code:02x?}"));
    }
    assert!(found as u64 > rounds() / 4, "the damage is too heavy to test anything");
}

fn mutate(corpus: &[Vec<u8>], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut code = random.choice(corpus).unwrap().clone();
    for _ in 0..random.usize(1..5) {
        // Most damage goes near the end, where the site is.
        let at = code.len().saturating_sub(if random.bool() {
            random.usize(..96)
        } else {
            random.usize(..700)
        });
        let aligned = at / 4 * 4;
        match (random.u8(..6), code.get_mut(at)) {
            (0, Some(byte)) => *byte ^= 1 << random.u8(..8),
            (1, Some(byte)) => *byte = random.u8(..),
            (2, _) => code.truncate(at),
            (3, _) => _ = code.drain(aligned..code.len().min(aligned + random.usize(..9))),
            (4, _) => _ = code.splice(aligned..aligned, random.u32(..).to_le_bytes()),
            _ => _ = code.splice(aligned..aligned, random.choice(corpus).unwrap().clone()),
        }
    }
    code
}

/// Checks all that the patcher relies on, and returns the number of sites.
fn check(code: &[u8]) -> usize {
    let sites = match find_sites(code) {
        Ok(sites) => sites,
        Err(error) => {
            assert!(matches!(error, SearchError::UnknownCode { offset } if offset < code.len()));
            return 0;
        }
    };
    assert!(sites.array_windows().all(|[first, second]| first.end <= second.at));
    for site in &sites {
        let original = &code[site.at..site.end];
        assert!(arch::put_jump(&mut original.to_vec(), 1 << 40, 1 << 40) <= original.len());
        assert!(SYSTEM_CALLS.split_whitespace().any(|call| original.ends_with(&assemble(call))));
        let trampoline = arch::trampoline(original, 1 << 40, (1 << 40) + 4096);
        assert!(original.len().max(trampoline.bytes().len()) <= arch::LONGEST_TRAMPOLINE);
    }
    sites.len()
}

#[test]
fn a_jump_reads_back_at_any_distance() {
    let (from, reach) = (1_usize << 50, arch::JUMP_REACH as isize - 8);
    let mut random = fastrand::Rng::with_seed(1);
    for distance in (0..1000).map(|_| random.isize(-reach..reach) & !3).chain([-reach, reach]) {
        let to = from.wrapping_add_signed(distance);
        let mut site = [0; 8];
        arch::put_jump(&mut site, from, to);
        assert_eq!(arch::jump_target(&site, from), Some(to));
    }
}
