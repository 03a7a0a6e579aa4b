//! The project's chores: `cargo xtask TASK`.

mod api;
mod bench;
mod consumers;
mod gpu;
mod guest;
mod install;
mod matrix;
mod missing;
mod platforms;
mod shell;
mod soak;
mod test;
mod wheel;

use anyhow::Result;
use std::process::ExitCode;

/// A task's name, what it does, its usage, and its entry point, which gets the other arguments.
type Task = (&'static str, &'static str, &'static str, fn(&[String]) -> Result<()>);

const TASKS: &[Task] = &[
    ("test", "run the tests", test::USAGE, test::run),
    ("bench", "compare the cache with UCX and the bare system calls", bench::USAGE, bench::run),
    (
        "install",
        "install the C library and the commands: --prefix DIR",
        install::USAGE,
        install::run,
    ),
    ("wheel", "build the Python wheel, and test it if asked", wheel::USAGE, wheel::run),
    (
        "matrix",
        "run every scenario under every monitor set, allocator and registrar",
        matrix::USAGE,
        matrix::run,
    ),
    ("soak", "run a mixed load for as long as asked", soak::USAGE, soak::run),
    (
        "guest",
        "run a command in an emulated machine with Soft-RoCE: -- COMMAND",
        guest::USAGE,
        guest::run,
    ),
    ("platforms", "test on other processors and C libraries", platforms::USAGE, platforms::run),
    ("gpu", "build and test the GPU support", gpu::USAGE, gpu::run),
    (
        "consumers",
        "build and run programs that use the project from outside",
        consumers::USAGE,
        consumers::run,
    ),
    ("api", "check or rewrite the records of the public interface", api::USAGE, api::run),
];

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let name = args.first().map_or("help", String::as_str);
    let Some((_, about, usage, run)) = TASKS.iter().find(|task| task.0 == name) else {
        println!("usage: cargo xtask TASK\n");
        for (name, about, ..) in TASKS {
            println!("  {name:<10} {about}");
        }
        if matches!(name, "help" | "--help" | "-h") {
            return ExitCode::SUCCESS;
        }
        eprintln!("\nerror: there is no task `{name}`");
        return ExitCode::from(2);
    };
    if args.get(1).is_some_and(|arg| arg == "--help" || arg == "-h") {
        println!("{about}\n\n{usage}");
        return ExitCode::SUCCESS;
    }
    match run(&args[1..]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
