//! Booting the guest. Its four serial ports carry the kernel's console and the job's standard
//! output, standard error and status.

use super::job::Job;
use super::kernel::Kernel;
use super::packages;
use crate::shell;
use anyhow::{Context, Result, bail};
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

/// One guest keeps two cores busy, so they take turns.
const LOCK: &str = "/tmp/mrcache-guest.lock";

const QEMU_ARGS: &str = "\
    -accel tcg -cpu max -smp 2 -m 2048 -nic none -nodefaults -display none -no-reboot \
    -kernel vmlinux -initrd initrd \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -chardev file,id=err,path=/dev/stderr,append=on \
    -serial file:console -serial stdio -serial chardev:err -serial file:status";

/// What `timeout` exits with when the time is up.
const TIMED_OUT: i32 = 124;

/// Runs the job, copies its standard output to `output`, and returns its status.
pub fn boot(job: &Job, kernel: Kernel, timeout_seconds: u32, output: &mut dyn Write) -> Result<u8> {
    let lock = take_turn().with_context(|| format!("cannot lock {LOCK}"))?;
    let (root, dir) = (packages::emulator()?, kernel.unpacked()?);
    fs::copy(root.join("bin/busybox"), dir.join("initramfs/busybox"))?;
    write_initrd(&dir, job)?;
    for port in ["console", "status"] {
        fs::write(dir.join(port), "")?;
    }

    let libraries = ["usr/lib", "lib"].map(|lib| root.join(lib).join("x86_64-linux-gnu"));
    let mut qemu = Command::new("timeout")
        .args(["--foreground", "--kill-after=10", &timeout_seconds.to_string()])
        .arg(root.join("usr/bin/qemu-system-x86_64"))
        .args(
            ["qemu", "seabios"]
                .iter()
                .flat_map(|it| ["-L".into(), root.join("usr/share").join(it)]),
        )
        .args(QEMU_ARGS.split_whitespace())
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off"])
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
        .env("LD_LIBRARY_PATH", env::join_paths(&libraries)?)
        .current_dir(&dir)
        // The file is empty, and this way the lock lasts as long as QEMU even if we are killed.
        .stdin(lock.try_clone()?)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start `timeout`")?;
    let (mut out, mut err) = qemu.stdout.take().zip(qemu.stderr.take()).expect("both are piped");
    let copied = thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut err, &mut io::stderr()));
        let copied = io::copy(&mut out, output).and_then(|_| output.flush());
        drop(out);
        copied
    });
    let ended = qemu.wait()?;
    copied.context("cannot pass on the guest's output")?;

    if let Ok(status) = fs::read_to_string(dir.join("status"))?.trim().parse() {
        return Ok(status);
    }
    let console = String::from_utf8_lossy(&fs::read(dir.join("console"))?).into_owned();
    if ended.code() == Some(TIMED_OUT) {
        bail!("the guest was stopped after {timeout_seconds} s (see --timeout)\n{console}");
    }
    bail!("the guest ended before its command did (QEMU: {ended})\n{console}")
}

fn take_turn() -> io::Result<File> {
    // Another user's file can be locked, but not created again.
    let lock = File::open(LOCK).or_else(|_| File::create(LOCK).and_then(|_| File::open(LOCK)))?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            eprintln!("guest: waiting for another guest to finish");
            lock.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(lock)
}

fn write_initrd(dir: &Path, job: &Job) -> Result<()> {
    let tree = dir.join("initramfs");
    fs::write(tree.join("job"), &job.script)?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let archive = "find . | ./busybox cpio -o -H newc >../initrd 2>/dev/null";
    shell::run(Command::new("sh").args(["-c", archive]).current_dir(tree))
}
