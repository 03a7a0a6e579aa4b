//! Builds the libraries that scenarios load.

use std::{env, path::Path, process::Command};

fn main() {
    build("src/ways/plugin.c", "plugin.so", &[]);
    build("src/unpatchable.c", "unpatchable.so", &["-O2", "-fno-asynchronous-unwind-tables"]);
}

fn build(source: &str, name: &str, flags: &[&str]) {
    println!("cargo::rerun-if-changed={source}");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", source, "-o"])
        .arg(library)
        .args(flags)
        .status();
    assert!(status.expect("a C compiler is installed").success());
}
