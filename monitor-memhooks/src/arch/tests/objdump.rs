//! The sites in this process's libc and loader are those that a reader of objdump would find.

use super::native::{is_system_call, loaded_number};
use crate::arch::call::Call;
use crate::patch::text::Text;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

/// Each instruction's offset in the segment, and its text with single spaces and no comment.
fn listing(text: &Text) -> Option<Vec<(usize, String)>> {
    let program = std::env::var("OBJDUMP").unwrap_or("objdump".into());
    let mut command = Command::new(program);
    command
        .args(["-d", "-F", "--no-show-raw-insn"])
        .arg(OsStr::from_bytes(text.path()))
        .env("LC_ALL", "C");
    let output = String::from_utf8(command.output().ok()?.stdout).unwrap();
    let hex = |digits: &str| usize::from_str_radix(digits.trim(), 16).ok();
    // As in `0000000000026000 <name> (File Offset: 0x26000):`.
    let heading = output.lines().find(|line| line.ends_with("):")).unwrap();
    let in_file = hex(heading.rsplit_once("0x").unwrap().1.trim_end_matches("):")).unwrap();
    let start = hex(heading.split_once(' ').unwrap().0).unwrap() - in_file + text.offset() as usize;
    let parse = |line: &str| {
        let (addr, instruction) = line.split_once(":\t")?;
        let words = instruction.split_whitespace().take_while(|word| !matches!(*word, "//" | "#"));
        Some((hex(addr)? - start, words.collect::<Vec<_>>().join(" ")))
    };
    Some(output.lines().filter_map(parse).collect())
}

#[test]
fn the_sites_agree_with_objdump() {
    compare(&super::texts(), &[]);
}

/// musl is never patched, but each of its memory calls must be found, or reported as unknown code.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_sites_in_musl_agree_with_objdump() {
    let path = "/lib/ld-musl-x86_64.so.1";
    let Ok(mut file) = std::fs::read(path) else { return testkit::skip("musl is not installed") };
    let mut unknown = Vec::new();
    while let Err(crate::arch::SearchError::UnknownCode { offset }) = crate::arch::find_sites(&file)
    {
        file[offset..][..2].copy_from_slice(&[0xcd, 0x80]); // `int 0x80`, to get past it
        unknown.push(offset);
    }
    let line = format!("1000-2000 r-xp 0 0:0 0 {path}");
    let segment = mrcache_process::parse_line(line.as_bytes()).unwrap();
    compare(&[Text::new(&segment, &file).unwrap()], &unknown);
}

/// Every instruction, and not only those around the sites: libc's string functions use AVX-512.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_decoder_agrees_with_objdump() {
    use crate::arch::native::instruction::{Flow, Instruction};
    let mut evex = 0;
    for text in super::texts() {
        let Some(listing) = listing(&text) else {
            return testkit::skip("objdump is not installed");
        };
        let file = std::fs::read(OsStr::from_bytes(text.path())).unwrap();
        let code = &file[text.offset() as usize..];
        let mut bias = None;
        for [(offset, line), (next, _)] in listing.array_windows() {
            let ours = Instruction::at(code, *offset);
            // objdump joins `fwait` to what follows, and leaves out the zeroes between sections.
            let gap = code.get(offset + ours.len..*next);
            assert!(
                code[*offset] == 0x9b || gap.is_some_and(|gap| gap.iter().all(|byte| *byte == 0)),
                "{line}"
            );
            let mut words = line.split(' ').skip_while(|word| {
                matches!(*word, "notrack" | "bnd" | "repz" | "addr32" | "data16" | "rex.W")
            });
            let (name, operand) = (words.next().unwrap(), words.next().unwrap_or_default());
            let is_branch = ["j", "call", "loop", "xbegin"].iter().any(|it| name.starts_with(it));
            let leaves = ["ret", "syscall", "hlt", "ud2", "int3", "xabort"].contains(&name);
            assert_eq!(ours.flow() != Flow::Next, is_branch || leaves, "{line}");
            let is_fixed = is_branch || leaves || name == "endbr64" || line.contains("(%rip)");
            assert_eq!(ours.is_movable(), !is_fixed, "{line}");
            // objdump gives addresses, which all lie equally far from our offsets.
            let target = usize::from_str_radix(operand, 16).ok().filter(|_| is_branch);
            assert_eq!(ours.target().is_some(), target.is_some(), "{line}");
            if let Some(distance) = target.zip(ours.target()).map(|(a, b)| a.wrapping_sub(b)) {
                assert_eq!(distance, *bias.get_or_insert(distance), "{line}");
            }
            evex += usize::from(code[*offset] == 0x62);
        }
    }
    let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
    assert!(evex > 0 || version == c"2.17");
}

fn compare(texts: &[Text], unknown: &[usize]) {
    let mut calls = Vec::new();
    for text in texts {
        let Some(listing) = listing(text) else { return testkit::skip("objdump is not installed") };
        let index_of = |offset| listing.binary_search_by_key(&offset, |line| line.0);
        let expected: BTreeSet<_> = (0..listing.len())
            .filter(|&index| {
                is_system_call(&listing[index].1) && !unknown.contains(&listing[index].0)
            })
            .filter_map(|index| {
                let lead = listing[..index].iter().rev().take(100).map(|line| line.1.as_str());
                let call = Call::from_number(loaded_number(lead)?)?;
                Some(format!("{call:?} at {:#x}", listing[index].0))
            })
            .collect();
        assert!(
            unknown.iter().all(|&offset| is_system_call(&listing[index_of(offset).unwrap()].1))
        );
        let mut found = BTreeSet::new();
        for (site, _) in text.sites() {
            assert!(index_of(site.at).is_ok(), "{site:x?} starts inside an instruction");
            let (offset, instruction) =
                &listing[index_of(site.end).unwrap_or_else(|next| next) - 1];
            assert!(is_system_call(instruction), "{site:x?} ends in {instruction}");
            found.extend(site.call.map(|call| format!("{call:?} at {offset:#x}")));
            calls.push(site.call);
        }
        assert_eq!(found, expected, "{}", crate::refusal::named(text.path()));
    }
    for call in [None, Some(Call::Mmap), Some(Call::Munmap), Some(Call::Mremap), Some(Call::Brk)] {
        assert!(calls.contains(&call), "no site for {call:?}");
    }
}
