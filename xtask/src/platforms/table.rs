//! The platforms, and how a program is run on each.

use super::build::{Build, glibc_libraries};
use anyhow::Result;
use std::process::Command;

/// Part of a test's name, and why such tests cannot run.
type LeftOut = &'static [(&'static str, &'static str)];

pub struct Platform {
    pub name: &'static str,
    pub build: Build,
    host: Host,
    pub left_out: &'static [LeftOut],
}

enum Host {
    ThisMachine,
    /// This machine, with the given version of glibc.
    Glibc(&'static str),
    /// qemu-user: its name for the processor, and the page size.
    Emulator(&'static str, usize),
}

const TOOLS: LeftOut = &[
    ("refusals::address_sanitizer", "the runtime is built for this machine's libc"),
    ("refusals::valgrind", "Valgrind is built for this machine's libc"),
];
const STATIC: LeftOut = &[
    ("libraries::", "a static program loads no library"),
    ("no_memory::starting", "searching all of libc allocates thousands of times, each a process"),
];
const EMULATOR: LeftOut = &[
    ("refusals::a_policy", "the emulator has no seccomp"),
    ("a_failing_swap", "the emulator has no seccomp"),
    ("refusals::a_sealed_page", "the emulator has no mseal"),
    ("no_memory::starting", "the emulator takes minutes for hundreds of starts"),
    ("no_memory::a_failed_self_test", "the emulator takes minutes for hundreds of starts"),
    ("a_fork_handler_may_open", "the emulator aborts when such a child starts a thread"),
    ("poked_code", "the emulator does not notice a write through /proc/self/mem"),
    ("huge_pages", "the emulator does not round to huge pages"),
];

const fn glibc(name: &'static str, version: &'static str) -> Platform {
    Platform { name, build: Build::OldestGlibc, host: Host::Glibc(version), left_out: &[TOOLS] }
}

const fn native(name: &'static str, build: Build, left_out: &'static [LeftOut]) -> Platform {
    Platform { name, build, host: Host::ThisMachine, left_out }
}

const fn emulated(name: &'static str, build: Build, cpu: &'static str, page: usize) -> Platform {
    Platform { name, build, host: Host::Emulator(cpu, page), left_out: &[TOOLS, EMULATOR] }
}

pub const PLATFORMS: &[Platform] = &[
    glibc("glibc-2.17", "2.17"),
    glibc("glibc-2.28", "2.28"),
    glibc("glibc-2.34", "2.34"),
    glibc("glibc-2.39", "2.39"),
    glibc("glibc-2.41", "2.41"),
    native("glibc-static", Build::StaticGlibc, &[TOOLS, STATIC]),
    native("musl", Build::Musl, &[]),
    emulated("aarch64", Build::Aarch64, "aarch64", 4096),
    emulated("aarch64-64k", Build::Aarch64, "aarch64", 65536),
    emulated("ppc64le", Build::Ppc64le, "ppc64le", 4096),
    emulated("ppc64le-64k", Build::Ppc64le, "ppc64le", 65536),
];

impl Platform {
    /// The words that go before a program's name.
    pub fn runner(&self) -> Vec<String> {
        let Host::Emulator(cpu, page) = &self.host else { return Vec::new() };
        let mut line = format!("qemu-{cpu} -L / -p {page}");
        if self.build == Build::Aarch64 && *page > 4096 {
            // qemu 7.2 faults on SVE loads from the end of the loader's last large page.
            line += " -cpu max,sve=off";
        }
        line.split(' ').map(String::from).collect()
    }

    pub fn prepare(&self, command: &mut Command) -> Result<()> {
        command.env_remove("LD_LIBRARY_PATH").env("HOOKS_TEST_PAGE_SIZE", "4096");
        match self.host {
            Host::ThisMachine => {}
            Host::Glibc(version) => {
                command.current_dir(glibc_libraries(version)?);
                command.env("HOOKS_TEST_GLIBC", version);
            }
            Host::Emulator(_, page) => {
                command.env("HOOKS_TEST_PAGE_SIZE", page.to_string());
                command.env("HOOKS_TEST_PROCESSES", "20");
                // A fork may copy the lock of the emulator's own allocator, and the child then hangs.
                command.env("G_SLICE", "always-malloc");
                // The test harness itself has crashed qemu 7.2 when it started tests side by side.
                command.arg("--test-threads=1");
            }
        }
        if let Some(prefix) = self.build.cross_prefix() {
            command.env("OBJDUMP", format!("{prefix}-objdump"));
        }
        Ok(())
    }
}
