//! The project's chores: `cargo xtask TASK`.

mod api;
mod bench;
mod consumers;
mod gpu;
mod guest;
mod install;
mod matrix;
mod platforms;
mod shell;
mod soak;
mod test;

use anyhow::Result;
use std::process::ExitCode;

/// A task's name, what it does, and its entry point, which gets the remaining arguments.
type Task = (&'static str, &'static str, fn(&[String]) -> Result<()>);

const TASKS: &[Task] = &[
    ("test", "run the tests", test::run),
    ("bench", "compare the cache with UCX and the bare system calls", bench::run),
    ("install", "install the C library: --prefix DIR", install::run),
    ("matrix", "run every scenario under every monitor set, allocator and registrar", matrix::run),
    ("soak", "run a mixed load for as long as asked", soak::run),
    ("guest", "run a command in an emulated machine with Soft-RoCE: -- COMMAND", guest::run),
    ("platforms", "test on other processors and C libraries", platforms::run),
    ("gpu", "build and test the GPU support", gpu::run),
    ("consumers", "build and run programs that use the project from outside", consumers::run),
    ("api", "check or rewrite the records of the public interface", api::run),
];

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let name = args.first().map_or("help", String::as_str);
    let Some((_, _, run)) = TASKS.iter().find(|task| task.0 == name) else {
        println!("usage: cargo xtask TASK\n");
        for (name, about, _) in TASKS {
            println!("  {name:<10} {about}");
        }
        if matches!(name, "help" | "--help" | "-h") {
            return ExitCode::SUCCESS;
        }
        eprintln!("\nerror: there is no task `{name}`");
        return ExitCode::from(2);
    };
    match run(&args[1..]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
