//! `cargo xtask api`: the public Rust interface of each crate, read from rustdoc's pages and
//! compared with its record in `api/`. mrcache-c records the C interface itself.

use crate::shell::{self, cargo, root, target_dir};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub const USAGE: &str = "usage: cargo xtask api [--write]";

/// The crates with a stable interface.
const CRATES: &[&str] = &[
    "monitor-core",
    "monitor-cuda",
    "monitor-files",
    "monitor-hip",
    "monitor-memhooks",
    "monitor-ucx",
    "monitor-uffd",
    "mrcache",
    "mrcache-alloc",
    "mrcache-peers",
    "mrcache-window",
    "uring-reg",
    "verbs-reg",
];
/// The features that add items. `mpi` needs an MPI to build.
const FEATURES: &str = "mrcache-window/mpi,mrcache-window/verbs";
/// The traits that the compiler implements, and that we do not promise.
const UNPROMISED: [&str; 5] =
    ["Freeze", "RefUnwindSafe", "UnwindSafe", "UnsafeUnpin", "StructuralPartialEq"];

pub fn run(args: &[String]) -> Result<()> {
    let write = match args {
        [] => false,
        [flag] if flag == "--write" => true,
        _ => bail!("{USAGE}"),
    };
    let mut doc = cargo();
    doc.args(["doc", "--quiet", "--no-deps", "--lib", "--features", FEATURES]);
    shell::run(doc.args(CRATES.iter().flat_map(|name| ["--package", name])))?;

    let mut changed = false;
    for name in CRATES {
        let manifest = fs::read_to_string(root().join(name).join("Cargo.toml"))?;
        let features = manifest.lines().skip_while(|line| *line != "[features]").skip(1);
        let features = features
            .take_while(|line| !line.starts_with('['))
            .filter(|line| !line.starts_with('#'));
        let mut lines: BTreeSet<String> = features
            .filter_map(|line| line.split_once(" = "))
            .map(|(name, value)| {
                if name == "default" {
                    format!("default features {value}")
                } else {
                    format!("feature {name}")
                }
            })
            .collect();
        let module = name.replace('-', "_");
        read_module(&target_dir().join("doc").join(&module), &module, &mut lines)?;

        let record = root().join("api").join(format!("{name}.txt"));
        if write {
            fs::create_dir_all(root().join("api"))?;
            fs::write(record, lines.iter().map(|line| format!("{line}\n")).collect::<String>())?;
            continue;
        }
        let recorded =
            fs::read_to_string(record).unwrap_or_default().lines().map(String::from).collect();
        for line in lines.symmetric_difference(&recorded) {
            println!("{} {line}", if lines.contains(line) { '+' } else { '-' });
            changed = true;
        }
    }
    ensure!(
        !changed,
        "the interface has changed. Record additions with `--write`; a removal breaks users"
    );
    Ok(())
}

fn read_module(dir: &Path, module: &str, lines: &mut BTreeSet<String>) -> Result<()> {
    for file in fs::read_dir(dir)? {
        let path = file?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if path.is_dir() {
            read_module(&path, &format!("{module}::{name}"), lines)?;
        } else if name.ends_with(".html") {
            let page = fs::read_to_string(&path)?;
            let owner = match name.split('.').collect::<Vec<_>>()[..] {
                [_kind, item, _] => format!("{module}::{item}"),
                _ => module.to_owned(),
            };
            lines.extend(declarations(&page).map(|text| format!("{owner}: {text}")));
        }
    }
    Ok(())
}

/// The page's item, its re-exports, its own methods and constants, and the traits it implements.
fn declarations(page: &str) -> impl Iterator<Item = String> {
    let up_to = |heading: &str| page.split(&format!("<h2 id=\"{heading}")).next().unwrap_or(page);
    let between = |text: &str, open: &str, close: &str| -> Vec<String> {
        text.split(open)
            .skip(1)
            .filter_map(|rest| Some(plain(rest.split_once('>')?.1.split_once(close)?.0)))
            .collect()
    };
    let is_trait = page.contains("class=\"rustdoc trait\"");
    let (methods, traits) = match is_trait {
        // A trait's page lists its implementations on foreign types, which no other page does.
        true => (
            "",
            up_to("implementors").split_once("<h2 id=\"foreign-impls").map_or("", |(_, rest)| rest),
        ),
        false => (up_to("trait-implementations"), up_to("blanket-implementations")),
    };
    let item = between(page, "<pre class=\"rust item-decl\"", "</pre>");
    let reexports = between(page, "<dt id=\"reexport", "</dt>");
    let methods = between(methods, "<h4 class=\"code-header\"", "</h4>");
    let is_promised =
        |text: &String| !UNPROMISED.iter().any(|name| text.contains(&format!("{name} for")));
    let traits =
        between(traits, "<h3 class=\"code-header\"", "</h3>").into_iter().filter(is_promised);
    item.into_iter().chain(reexports).chain(methods).chain(traits)
}

/// HTML as one line of text.
fn plain(html: &str) -> String {
    let html = html.replace("<div", " <div");
    let parts = html.split('<').enumerate();
    let text: String = parts
        .map(
            |(at, part)| {
                if at == 0 { part } else { part.split_once('>').map_or("", |(_, text)| text) }
            },
        )
        .collect();
    let text = text
        .replace("&lt;", "<")
        .replace("&gt;", ">")
        .replace("&#39;", "'")
        .replace("&quot;", "\"");
    text.replace("&amp;", "&").split_whitespace().collect::<Vec<_>>().join(" ")
}
