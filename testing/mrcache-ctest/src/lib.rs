//! Builds C programs against libmrcache for the tests, as `cargo test` builds no C library.
//!
//! ```text
//! mrcache_ctest::run_cases(&mrcache_ctest::build("mrcache-c/tests/c/caching.c", &[]));
//! ```

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use testkit::{scratch_dir, workspace_root};

/// Where the library is installed: `$TESTKIT_PREFIX`, or else a debug build made on first use.
pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| install("libmrcache", &["--debug"]))
}

/// As [`prefix`], with the optimised build that users get.
fn optimised_prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| install("libmrcache-optimised", &[]))
}

/// A cold build may take longer than the watchdog allows, so this runs without one.
fn install(folder: &str, flags: &[&str]) -> PathBuf {
    if let Some(prefix) = env::var_os("TESTKIT_PREFIX") {
        return prefix.into();
    }
    let prefix = scratch_dir(folder);
    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["xtask", "install", "--libraries-only", "--prefix"])
        .arg(&prefix)
        .args(flags)
        .current_dir(workspace_root())
        .env_remove("DESTDIR")
        .output()
        .expect("cargo starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    prefix
}

/// The shared library, for `dlopen`.
pub fn shared_library() -> PathBuf {
    prefix().join("lib/libmrcache.so")
}

/// The C compiler, which finds `mrcache.h`, and the headers of the tests and the examples.
/// It does not link the library.
pub fn cc() -> Command {
    let mut command = testkit::cc();
    command.current_dir(workspace_root()).arg("-I").arg(prefix().join("include"));
    command.args(["-Itesting/mrcache-ctest/include", "-Iexamples/c"]);
    command
}

/// The arguments that link the shared library, and let the program find it.
pub fn link_shared() -> [String; 3] {
    link_from(prefix())
}

fn link_from(prefix: &Path) -> [String; 3] {
    let lib = prefix.join("lib");
    [format!("-L{}", lib.display()), format!("-Wl,-rpath,{}", lib.display()), "-lmrcache".into()]
}

/// Compiles `source`, a path from the root of the checkout, with [`cc`] and more arguments.
/// Returns the output, which is the same file for the same source and arguments.
pub fn compile(source: &str, args: &[&str]) -> PathBuf {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((source, args));
    let stem = Path::new(source).file_stem().expect("the source is a file").display();
    let output = scratch_dir("c-programs").join(format!("{stem}-{hash:016x}"));
    // Another test may be running the last build.
    let unique = format!("{}-{}", std::process::id(), SERIAL.fetch_add(1, Relaxed));
    let fresh = output.with_extension(unique);
    testkit::run(cc().arg(source).args(args).arg("-o").arg(&fresh));
    std::fs::rename(fresh, &output).expect("the scratch folder is writable");
    output
}

/// As [`compile`], and links the shared library.
pub fn build(source: &str, args: &[&str]) -> PathBuf {
    build_on(prefix(), source, args)
}

/// As [`build`], for a test that depends on the sizes of frames or on counts of instructions.
pub fn build_optimised(source: &str, args: &[&str]) -> PathBuf {
    build_on(optimised_prefix(), source, args)
}

fn build_on(prefix: &Path, source: &str, args: &[&str]) -> PathBuf {
    let link = link_from(prefix);
    compile(source, &[&link.each_ref().map(String::as_str), args].concat())
}

/// Runs each of the `CASES` of a program in a process of its own. None may print, so that this
/// also shows that the library does not.
pub fn run_cases(program: &Path) {
    run_cases_with(program, &[]);
}

/// As [`run_cases`], with more variables in the environment.
pub fn run_cases_with(program: &Path, variables: &[(&str, &str)]) {
    let cases = testkit::run(&mut Command::new(program));
    assert!(!cases.is_empty(), "{} has no cases", program.display());
    for case in cases.lines() {
        let said = testkit::run(Command::new(program).arg(case).envs(variables.iter().copied()));
        assert_eq!(said, "", "{case} printed");
    }
}

/// Whether `pins.h` and `judge.h` work here. If not, the calling test is skipped.
pub fn has_pins() -> bool {
    let pins = uring_reg::Uring::new();
    pins.inspect_err(|why| testkit::skip(&why.to_string())).is_ok()
}
