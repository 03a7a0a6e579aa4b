//! Building C programs for tests.

use std::path::{Path, PathBuf};
use std::process::Command;

/// The root of the checkout.
pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("testkit is inside the workspace")
}

/// A folder for one test's files, under `target`. No two tests may use the same name.
pub fn scratch_dir(name: &str) -> PathBuf {
    let dir = workspace_root().join("target/scratch").join(name);
    std::fs::create_dir_all(&dir).expect("target is writable");
    dir
}

/// The C compiler (`$CC`, or `cc`), with warnings denied.
pub fn cc() -> Command {
    let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    command.args(["-Wall", "-Wextra", "-Werror", "-O2", "-g", "-pthread"]);
    command
}
