//! The sites in this process's libc and loader are those that a reader of objdump would find.

use super::native::{is_system_call, loaded_number};
use crate::call::Call;
use crate::text::{self, Text};
use crate::wrappers::Wrappers;
use std::collections::BTreeSet;
use std::process::Command;

/// Each instruction's offset in the segment, and its text with single spaces and no comment.
fn listing(text: &Text) -> Option<Vec<(usize, String)>> {
    let program = std::env::var("OBJDUMP").unwrap_or("objdump".into());
    let mut command = Command::new(program);
    command.args(["-d", "-F", "--no-show-raw-insn"]).arg(&text.path).env("LC_ALL", "C");
    let output = String::from_utf8(command.output().ok()?.stdout).unwrap();
    let hex = |digits: &str| usize::from_str_radix(digits.trim(), 16).ok();
    // As in `0000000000026000 <name> (File Offset: 0x26000):`.
    let heading = output.lines().find(|line| line.ends_with("):")).unwrap();
    let in_file = hex(heading.rsplit_once("0x").unwrap().1.trim_end_matches("):")).unwrap();
    let start = hex(heading.split_once(' ').unwrap().0).unwrap() - in_file + text.offset as usize;
    let parse = |line: &str| {
        let (addr, instruction) = line.split_once(":\t")?;
        let words = instruction.split_whitespace().take_while(|word| !matches!(*word, "//" | "#"));
        Some((hex(addr)? - start, words.collect::<Vec<_>>().join(" ")))
    };
    Some(output.lines().filter_map(parse).collect())
}

#[test]
fn the_sites_agree_with_objdump() {
    let resident = text::resident(&Wrappers::find().anchors()).unwrap();
    let others = text::others(&resident).unwrap();
    compare(&[resident, others].concat(), &[]);
}

/// musl is never patched, but each of its memory calls must be found, or reported as unknown code.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_sites_in_musl_agree_with_objdump() {
    let path = std::path::PathBuf::from("/lib/ld-musl-x86_64.so.1");
    let Ok(mut file) = std::fs::read(&path) else { return testkit::skip("musl is not installed") };
    let mut unknown = Vec::new();
while let Err(code) = crate::arch::find_sites(&file) {
file[code.offset..][..2].copy_from_slice(&[0xcd, 0x80]); // `int 0x80`, to get past it
unknown.push(code.offset);
}
let sites = crate::arch::find_sites(&file).unwrap().into_iter().map(|site| (site, Vec::new()));
    let range = monitor_core::AddrRange::of(&file);
    compare(&[Text { range, path, offset: 0, is_resident: false, sites: sites.collect() }], &unknown);
}

fn compare(texts: &[Text], unknown: &[usize]) {
    let mut calls = Vec::new();
    for text in texts {
        let Some(listing) = listing(text) else { return testkit::skip("objdump is not installed") };
        let index_of = |offset| listing.binary_search_by_key(&offset, |line| line.0);
        let expected: BTreeSet<_> = (0..listing.len())
            .filter(|&index| is_system_call(&listing[index].1) && !unknown.contains(&listing[index].0))
            .filter_map(|index| {
                let lead = listing[..index].iter().rev().take(100).map(|line| line.1.as_str());
                let call = Call::from_number(loaded_number(lead)?)?;
                Some(format!("{call:?} at {:#x}", listing[index].0))
            })
            .collect();
        assert!(unknown.iter().all(|&offset| is_system_call(&listing[index_of(offset).unwrap()].1)));
let mut found = BTreeSet::new();
        for (site, _) in &text.sites {
            assert!(index_of(site.at).is_ok(), "{site:x?} starts inside an instruction");
            let (offset, instruction) = &listing[index_of(site.end).unwrap_or_else(|next| next) - 1];
            assert!(is_system_call(instruction), "{site:x?} ends in {instruction}");
            found.extend(site.call.map(|call| format!("{call:?} at {offset:#x}")));
            calls.push(site.call);
        }
        assert_eq!(found, expected, "{}", text.path.display());
    }
    for call in [None, Some(Call::Mmap), Some(Call::Munmap), Some(Call::Mremap), Some(Call::Brk)] {
        assert!(calls.contains(&call), "no site for {call:?}");
    }
}
