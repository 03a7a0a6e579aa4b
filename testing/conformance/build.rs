//! Builds the library that a scenario loads and unloads.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=src/ways/plugin.c");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("plugin.so");
    let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "src/ways/plugin.c", "-o"])
        .arg(library)
        .status();
    assert!(status.expect("a C compiler is installed").success());
}
