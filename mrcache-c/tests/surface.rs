//! What the installed files promise: symbols, header, codes and the front page.

use mrcache_ctest::{build, cc, prefix, shared_library};
use std::collections::HashSet;
use std::fs;
use std::process::Command;
use testkit::{run, scratch_dir};

const HEADER: &str = include_str!("../include/mrcache.h");
const SYMBOLS: &str = include_str!("../symbols.txt");

fn defined(which: &str, file: &str) -> Vec<String> {
    let mut nm = Command::new("nm");
    nm.args([which, "--defined-only", "--portability"]).arg(prefix().join(file));
    let listing = run(&mut nm);
    let lines = listing.lines().filter(|line| !line.ends_with(':'));
    let mut names: Vec<_> = lines.filter_map(|line| Some(line.split_once(' ')?.0.into())).collect();
    names.sort();
    names
}

fn run_source(name: &str, source: &str) -> String {
    let path = scratch_dir("c-surface").join(name);
    fs::write(&path, source).unwrap();
    run(&mut Command::new(build(path.to_str().unwrap(), &[])))
}

#[test]
fn both_libraries_define_the_recorded_symbols_and_no_other() {
    let recorded: Vec<_> = SYMBOLS.lines().collect();
    assert_eq!(defined("--dynamic", "lib/libmrcache.so"), recorded);
    assert_eq!(defined("--extern-only", "lib/libmrcache.a"), recorded);
}

#[test]
fn the_shared_library_has_its_soname_stays_loaded_and_needs_only_the_c_runtime() {
    let dynamic = run(Command::new("readelf").arg("--dynamic").arg(shared_library()));
    assert!(dynamic.contains("[libmrcache.so.0]") && dynamic.contains("NODELETE"), "{dynamic}");
    let runtime = ["[libc.", "[libm.", "[libdl.", "[libpthread.", "[libgcc_s.", "[ld"];
    for needed in dynamic.lines().filter(|line| line.contains("(NEEDED)")) {
        assert!(runtime.iter().any(|name| needed.contains(name)), "{needed}");
    }
}

#[test]
fn the_header_is_strict_c99() {
    let header = prefix().join("include/mrcache.h");
    run(cc().args(["-std=c99", "-pedantic", "-Wstrict-prototypes", "-fsyntax-only"]).arg(header));
}

#[test]
fn the_header_is_strict_cpp() {
    let strict = ["-x", "c++", "-std=c++11", "-pedantic", "-Wold-style-cast", "-fsyntax-only"];
    run(cc().args(strict).arg(prefix().join("include/mrcache.h")));
}

#[test]
fn each_function_has_its_ownership_and_thread_rules() {
    for symbol in SYMBOLS.lines() {
        let declares = |item: &&str| {
            item.split_once("*/").is_some_and(|(_, code)| code.contains(&format!("{symbol}(")))
        };
        let item = HEADER.split("/**").find(declares).expect(symbol).to_lowercase();
        let has_pointers =
            item.split_once("*/").unwrap().1.split(';').next().unwrap().contains('*');
        assert!(item.contains("threads:"), "{symbol} has no thread rule");
        assert!(item.contains("ownership") || !has_pointers, "{symbol} has no ownership rule");
    }
}

#[test]
fn each_code_has_a_number_and_a_text_of_its_own() {
    let names = HEADER.lines().filter_map(|line| line.strip_prefix("#define MRCACHE_ERR_"));
    let codes: Vec<i32> =
        names.map(|rest| rest.split_once(' ').unwrap().1.parse().unwrap()).collect();
    assert!(codes.len() > 20 && codes.iter().all(|code| *code < 0));
    // No function returns 1, so it gets the text of every unknown code.
    let all = codes.iter().chain(&[0, 1]);
    let calls: String = all.map(|code| format!("puts(mrcache_strerror({code}));")).collect();
    let source = format!("#include <mrcache.h>\n#include <stdio.h>\nint main(void) {{ {calls} }}");
    let texts = run_source("codes.c", &source);
    assert_eq!(texts.lines().collect::<HashSet<_>>().len(), codes.len() + 2, "{texts}");
}

#[test]
fn the_front_pages_example_runs() {
    let (_, rest) = include_str!("../README.md").split_once("```c\n").unwrap();
    let (source, _) = rest.split_once("```").unwrap();
    assert_eq!(run_source("first.c", source), "1000 requests, 1 registered\n");
}
