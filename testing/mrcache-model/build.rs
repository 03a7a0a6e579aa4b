//! Copies the shipped sources of the lock-free protocols, and puts a switch on each step that a
//! protocol's argument rests on, so that a model can be run without it.

use std::path::Path;
use std::{env, fs};

const MODULES: [(&str, &str); 9] = [
    ("range", "monitor-core/src/range.rs"),
    ("readers", "monitor-core/src/lockfree/readers.rs"),
    ("member", "monitor-core/src/subscribers/member.rs"),
    ("chain", "monitor-core/src/subscribers/chain.rs"),
    ("access", "mrcache/src/terms/access.rs"),
    ("check", "mrcache/src/watch/check.rs"),
    ("uncached", "mrcache/src/terms/uncached.rs"),
    ("index", "mrcache/src/index/mod.rs"),
    ("list", "mrcache/src/base/list.rs"),
];
const SUBMODULES: [&str; 6] = [
    "mrcache/src/index/entry.rs",
    "mrcache/src/index/hold.rs",
    "mrcache/src/index/table/mod.rs",
    "mrcache/src/index/table/leaf.rs",
    "mrcache/src/index/table/node.rs",
    "mrcache/src/index/table/writer.rs",
];

/// A step's name, the text that follows it, its code, and what stands for it when it is off.
const STEPS: &[(&str, &str, &str, &str)] = &[
    ("grace before reuse", " {", "walkers.poll(&mut self.grace)", "true"),
    (
        "leaf's first entry",
        ";",
        "leaf.open_way(Span { first: 0, last: usize::MAX }).set(end.get())",
        "()",
    ),
    ("miss's slot", ";\n        if entry.go_live", "slot.store(address(entry), Release)", "()"),
    ("leaf's emptiness", " {", "leaf.is_empty()", "true"),
    (
        "reclaimer's look at the count",
        "\n",
        "self.state.compare_exchange(parked.0, parked.with_phase(FREE), AcqRel, Relaxed).is_ok()",
        "true",
    ),
    ("holder's barrier", "; // The slot is visible", "barrier::light()", "()"),
    ("releaser's barrier", "; // The empty slot is visible", "barrier::light()", "()"),
    ("reclaimer's barrier", "; // The states are visible", "barrier::heavy(any_quick)", "()"),
    ("holder's fence", "; // The holder's", "barrier::careful()", "()"),
    ("releaser's fence", "; // The releaser's", "barrier::careful()", "()"),
    ("care", ";", "barrier::is_asymmetric()", "true"),
    ("quick recheck", " {", "!entry.serves_at_once(start, len, access)", "false"),
    ("recheck", " {", "entry.serves(range, access)", "Some(entry.state())"),
    ("clone's count", ";", "self.entry().hold_again()", "()"),
    ("miss's fence", "; // The placeholder is visible", "fence(SeqCst)", "()"),
    (
        "miss's recheck",
        ".then(|| state.with_phase(LIVE) - count)",
        "state.is_placeholder()",
        "true",
    ),
    ("merge's recheck", ");", "other.state().is_live()", "true"),
    ("walker's fence", "; // The retirements are visible", "fence_after_rmw()", "()"),
    ("glance's recheck", "\n", "self.changes.merges.load(Acquire) == merges", "true"),
    ("second walk", " {", "self.changes.merges.load(Acquire) == before", "true"),
];

fn main() {
    let out = env::var("OUT_DIR").expect("cargo sets it");
    let mut found = [0; STEPS.len()];
    for file in MODULES.map(|(_, file)| file).into_iter().chain(SUBMODULES) {
        println!("cargo::rerun-if-changed=../../{file}");
        let mut text =
            fs::read_to_string(Path::new("../..").join(file)).expect("the source exists");
        for ((name, after, code, off), found) in STEPS.iter().zip(&mut found) {
            let step = format!("{code}{after}");
            *found += text.matches(&step).count();
            text = text.replace(
                &step,
                &format!("(if crate::is_off({name:?}) {{ {off} }} else {{ {code} }}){after}"),
            );
        }
        let copy = Path::new(&out).join(file);
        fs::create_dir_all(copy.parent().expect("it has a folder"))
            .expect("the folder can be made");
        fs::write(copy, text).expect("the copy can be written");
    }
    for ((name, ..), found) in STEPS.iter().zip(found) {
        assert_eq!(found, 1, "the step \"{name}\" must stand once in the sources");
    }
    let declare = |(name, file): (&str, &str)| {
        format!(
            "#[path = {:?}] #[allow(unused, clippy::all)] mod {name};\n",
            format!("{out}/{file}")
        )
    };
    fs::write(format!("{out}/modules.rs"), MODULES.map(declare).concat())
        .expect("it can be written");
}
