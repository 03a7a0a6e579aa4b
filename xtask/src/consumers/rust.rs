//! Consumers of the Rust crates.

use super::{Site, judge};
use crate::shell::{self, cargo, read, root, target_dir};
use anyhow::Result;
use std::path::Path;
use std::{env, fs};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn build(site: &Site, folder: &Path, manifest: &str) -> Result<()> {
    fs::write(folder.join("Cargo.toml"), manifest)?;
    // So that a new release of another crate cannot change the outcome.
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    shell::run(site.command(cargo().get_program()).args(["build", "--quiet"]).current_dir(folder))
}

/// Builds and judges a project that gets our crates from `source`.
fn project(site: &Site, name: &str, source: &str, patches: &str) -> Result<()> {
    let folder = site.folder.join(name);
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("src/main.rs"), include_str!("main.rs.in"))?;
    let manifest = format!(
        r#"package = {{ name = "{name}", edition = "2024" }}
        profile.dev.debug = false
        [dependencies]
        libc = "0.2"
        mrcache = {source}
        uring-reg = {source}
        [patch.crates-io]
        {patches}"#
    );
    build(site, &folder, &manifest)?;
    judge(site.program(target_dir().join("consumers/debug").join(name)))
}

/// From the checkout's last commit.
pub fn from_git(site: &Site) -> Result<()> {
    let commit = read(site.command("git").arg("-C").arg(root()).args(["rev-parse", "HEAD"]))?;
    // The checkout may be shallow, or on no branch.
    let copy = site.folder.join("repository");
    shell::run(site.command("git").args(["init", "--quiet", "--initial-branch=main"]).arg(&copy))?;
    let mut unpack = site.command("sh");
    unpack.args(["-ec", UNPACK, "sh"]).arg(root()).arg(commit.trim());
    shell::run(unpack.current_dir(&copy))?;
    project(site, "from-git", &format!(r#"{{ git = "file://{}" }}"#, copy.display()), "")
}

const UNPACK: &str = r#"git -C "$1" archive "$2" | tar -x
    git add --all
    git -c user.name=xtask -c user.email=xtask@example.com commit --quiet --no-gpg-sign -m Copy"#;

/// From what `cargo package` makes. Every package is built here, not by cargo's own check, which
/// goes on using the first package that it saw of each version.
pub fn from_packages(site: &Site) -> Result<()> {
    let built = target_dir().join("consumers");
    let packages = built.join("package");
    if packages.exists() {
        fs::remove_dir_all(&packages)?;
    }
    let mut package = cargo();
    package.args(["package", "--workspace", "--allow-dirty", "--no-verify", "--quiet"]);
    // It is never published, and neither is the registrar that it depends on.
    package.args(["--exclude", "mrcache-gpu-check"]);
    shell::run(package.env("CARGO_TARGET_DIR", &built))?;

    let unpacked = site.folder.join("packages");
    fs::create_dir(&unpacked)?;
    let mut patches = String::new();
    for file in fs::read_dir(&packages)? {
        let file = file?;
        if let Some(name) =
            file.file_name().to_string_lossy().strip_suffix(&format!("-{VERSION}.crate"))
        {
            shell::run(site.command("tar").arg("-xmf").arg(file.path()).current_dir(&unpacked))?;
            patches += &format!("{name}.path = \"../packages/{name}-{VERSION}\"\n");
        }
    }
    let workspace = format!(
        r#"workspace = {{ resolver = "3", members = ["*-{VERSION}"] }}
        profile.dev.debug = false
        [patch.crates-io]
        {patches}"#
    );
    build(site, &unpacked, &workspace)?;
    project(site, "from-packages", &format!("\"={VERSION}\""), &patches)
}
