//! Compiles the C side of the `mpi` and `verbs` features against this machine's own headers.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "mpi")]
    mpi();
    #[cfg(feature = "verbs")]
    shim("readers", "verbs", &mut cc::Build::new());
}

#[cfg(any(feature = "mpi", feature = "verbs"))]
fn shim(folder: &str, name: &str, build: &mut cc::Build) {
    let source = format!("src/{folder}/{name}.c");
    println!("cargo::rerun-if-changed={source}");
    build.file(source).compile(&format!("mrcache_window_{name}"));
}

#[cfg(feature = "mpi")]
fn mpi() {
    println!("cargo::rerun-if-env-changed=MPICC");
    let mpicc = std::env::var("MPICC").unwrap_or("mpicc".into());
    // Open MPI, MPICH and their descendants all answer with the command that they would run.
    let shown = std::process::Command::new(&mpicc).arg("-show").output();
    let Some(shown) = shown.ok().filter(|shown| shown.status.success()) else {
        return println!(
            "cargo::error=the `mpi` feature needs MPI's C compiler, and `{mpicc} -show` failed; \
             install an MPI, or name its compiler in MPICC"
        );
    };
    shim("collective", "mpi", cc::Build::new().compiler(mpicc));
    for word in String::from_utf8_lossy(&shown.stdout).replace('"', "").split_whitespace() {
        if let Some(folder) = word.strip_prefix("-L") {
            println!("cargo::rustc-link-search=native={folder}");
        } else if let Some(library) = word.strip_prefix("-l") {
            println!("cargo::rustc-link-lib={library}");
        }
    }
}
