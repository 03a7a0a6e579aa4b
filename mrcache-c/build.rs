//! Names the shared library, and keeps it loaded for good.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The number changes only if a program built against an older header would break.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmrcache.so.0");
    // Hooks, threads and exit handlers point into it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // A second copy in the process must not capture this one's calls to itself.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
