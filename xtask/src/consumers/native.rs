//! Consumers of the C library.

use super::{Site, hits, judge};
use crate::shell::{self, read, root};
use anyhow::{Context, Result, ensure};
use std::env;
use std::path::Path;
use std::process::Command;

const WARNINGS: &str = "-Wall -Wextra -Werror";

/// Compiles with the flags that pkg-config gives for `query`.
fn compile(site: &Site, args: &str, query: &str, output: &str) -> Result<()> {
    site.prefix()?;
    let flags = read(site.command("pkg-config").arg("--cflags").args(query.split(' ')))?;
    let mut cc = site.command(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(format!("-O1 -g {WARNINGS} {args} {flags}").split_whitespace());
    shell::run(cc.args(["-o", output]))
}

fn with_library(site: &Site, program: &str) -> Result<Command> {
    let mut command = site.program(program);
    command.env("LD_LIBRARY_PATH", site.prefix()?.join("lib"));
    Ok(command)
}

pub fn shared(site: &Site) -> Result<()> {
    compile(site, "-std=gnu99 c/send.c", "--libs mrcache", "send")?;
    judge(with_library(site, "./send")?)
}

pub fn r#static(site: &Site) -> Result<()> {
    compile(site, "c/send.c", "--libs mrcache-static", "send-archive")?;
    judge(site.program("./send-archive"))?;
    compile(site, "-static -Wl,--no-warnings c/send.c", "--libs --static mrcache", "send-static")?;
    judge(site.program("./send-static"))
}

pub fn cmake(site: &Site) -> Result<()> {
    let mut configure = site.command("cmake");
    configure.args(["-S", "cpp", "-B", "build", "-DCMAKE_CXX_STANDARD=11"]);
    configure.arg(format!("-DCMAKE_CXX_FLAGS={WARNINGS}")).env("CMAKE_PREFIX_PATH", site.prefix()?);
    read(&mut configure)?;
    read(site.command("cmake").args(["--build", "build"]))?;
    judge(site.program("build/send"))?;
    judge(site.program("build/send-static"))
}

pub fn python(site: &Site) -> Result<()> {
    let has_numpy = |python: &&str| {
        let output = Command::new(python).args(["-c", "import numpy"]).output();
        output.is_ok_and(|output| output.status.success())
    };
    let python = ["python3", "/usr/bin/python3"].into_iter().find(has_numpy);
    let mut script = site.program(python.context("no python3 has NumPy")?);
    compile(site, "-shared -fPIC -DPINS_API= -x c c/pins.h", "mrcache", "libpins.so")?;
    let libraries = env::join_paths([&site.folder, &site.prefix()?.join("lib")])?;
    script.arg("python/send.py").env("LD_LIBRARY_PATH", libraries);
    judge(script)
}

/// Builds the example as `NAME`, and a tour of the other functions as `NAME-tour`.
fn compile_for_checker(site: &Site, flags: &str, name: &str) -> Result<()> {
    let sources =
        ["mrcache-c/tests/c/tour.c", "testing/mrcache-ctest/include"].map(|to| root().join(to));
    shell::run(site.command("cp").arg("-r").args(sources).arg("."))?;
    compile(site, &format!("{flags} c/send.c"), "--libs mrcache", name)?;
    let tour = format!("{flags} -pthread -Ic -Iinclude tour.c");
    compile(site, &tour, "--libs mrcache", &format!("{name}-tour"))
}

/// Both programs must be clean, and the checker must notice a leak that is made on purpose.
fn check(name: &str, checked: impl Fn(&Path) -> Result<Command>) -> Result<()> {
    let (send, tour) = (Path::new(".").join(name), Path::new(".").join(format!("{name}-tour")));
    hits(&mut checked(&send)?)?;
    shell::run(&mut checked(&tour)?)?;
    let leaky = checked(&tour)?.arg("leak").output()?;
    ensure!(leaky.status.code() == Some(23), "a leak went unnoticed: {leaky:?}");
    Ok(())
}

pub fn address_sanitizer(site: &Site) -> Result<()> {
    // The runtime of GCC 12 can crash at start on the addresses that newer kernels give a PIE.
    compile_for_checker(site, "-fsanitize=address -no-pie", "asan")?;
    check("asan", |program| {
        let mut command = with_library(site, "env")?;
        command.arg("ASAN_OPTIONS=detect_leaks=1:exitcode=23").arg(program);
        Ok(command)
    })
}

pub fn valgrind(site: &Site) -> Result<()> {
    compile_for_checker(site, "", "plain")?;
    check("plain", |program| {
        let mut command = with_library(site, "valgrind")?;
        command.args(["--quiet", "--error-exitcode=23", "--leak-check=full"]);
        // A subscription starts a thread for good, whose state valgrind calls "possibly lost".
        if program.ends_with("plain-tour") {
            command.args(["--errors-for-leak-kinds=definite", "--show-leak-kinds=definite"]);
        }
        command.arg(program);
        Ok(command)
    })
}
