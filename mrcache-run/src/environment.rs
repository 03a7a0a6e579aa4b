//! The variables that the program gets. The user's own are kept, and the peers' are not touched.

use crate::failure::Failure;
use mrcache_report::KEEP_FREED_TUNABLES;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

/// What is preloaded, and the library that it loads from its own folder once a peer is used.
const SHIM: &str = "libmrcache-shim.so";
const LIBRARY: &str = "libmrcache-preload.so";

/// AddressSanitizer otherwise refuses to be loaded after the shim.
const FOR_SANITIZER: &str = "verify_asan_link_order=0";

/// The variables to set, with their values. In these lists of options a later one overrules an
/// earlier one, so the user's come last.
pub(crate) fn changes(keeps_freed: bool) -> Result<Vec<(&'static str, OsString)>, Failure> {
    let mut changes = preloading(&libraries()?)?;
    changes.push(extended("ASAN_OPTIONS", FOR_SANITIZER.as_ref(), End::Front));
    if keeps_freed {
        changes.push(extended("GLIBC_TUNABLES", KEEP_FREED_TUNABLES.as_ref(), End::Front));
    }
    // The program reports even if it uses no peer. The processes that it starts do not.
    if env::var_os("MRCACHE_REPORT").is_some() {
        changes.push(("MRCACHE_RUN_PID", process::id().to_string().into()));
    }
    Ok(changes)
}

/// `PREFIX/lib/mrcache`, for a launcher in `PREFIX/bin`. The kernel has followed any links to it.
fn libraries() -> Result<PathBuf, Failure> {
    let launcher = env::current_exe()
        .map_err(|cause| Failure::ours(format!("cannot find its own file in /proc: {cause}")))?;
    let folder = launcher.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib/mrcache");
    for file in [SHIM, LIBRARY].map(|name| folder.join(name)) {
        fs::File::open(&file).map_err(|cause| {
            let (file, cure) = (file.display(), "`cargo xtask install` puts it there");
            Failure::ours(format!("cannot read {file}: {cause}; {cure}"))
        })?;
    }
    Ok(folder)
}

/// The loader splits `LD_PRELOAD` at spaces and colons, and knows no way to quote them. So a
/// folder with a space in its name goes into the search path, which is not split there.
fn preloading(folder: &Path) -> Result<Vec<(&'static str, OsString)>, Failure> {
    let has = |byte| folder.as_os_str().as_bytes().contains(&byte);
    if has(b':') || has(b' ') && has(b';') {
        let (folder, why) = (folder.display(), "the loader takes its `:` or `;` for a separator");
        return Err(Failure::ours(format!("cannot preload from {folder}: {why}; move it")));
    }
    // The user's preloaded libraries stay first, as allocators and sanitizers need to be. Our folder
    // holds nothing else, so it may go first in the search path, ahead of any other installation.
    Ok(if has(b' ') {
        vec![
            extended("LD_PRELOAD", SHIM.as_ref(), End::Back),
            extended("LD_LIBRARY_PATH", folder.as_ref(), End::Front),
        ]
    } else {
        vec![extended("LD_PRELOAD", folder.join(SHIM).as_ref(), End::Back)]
    })
}

enum End {
    Front,
    Back,
}

/// The list in a variable with `item` added, unless it is there already.
fn extended(name: &'static str, item: &OsStr, end: End) -> (&'static str, OsString) {
    let list = env::var_os(name).unwrap_or_default();
    let parts: &[&OsStr] = match end {
        _ if list.is_empty() => &[item],
        _ if env::split_paths(&list).any(|listed| listed == item) => &[&list],
        End::Front => &[item, &list],
        End::Back => &[&list, item],
    };
    (name, parts.join(":".as_ref()))
}
