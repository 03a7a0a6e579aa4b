//! The command itself, and what it does to a program that uses no peer.

use crate::rig::{assert_has, compiled, launcher, prefix};
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::{run, scratch_dir};

/// The exit status and the message.
fn refusal(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    assert_eq!(output.stdout, b"");
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn empty_folder(name: &str) -> PathBuf {
    fs::remove_dir_all(scratch_dir(name)).unwrap();
    scratch_dir(name)
}

fn copy_installation(to: &Path) -> PathBuf {
    for file in
        ["bin/mrcache-run", "lib/mrcache/libmrcache-shim.so", "lib/mrcache/libmrcache-preload.so"]
    {
        // A file that this process had open for writing could not be run while another thread forks.
        run(Command::new("install").arg("-D").arg(prefix().join(file)).arg(to.join(file)));
    }
    to.join("bin/mrcache-run")
}

#[test]
fn the_program_takes_the_launchers_place_with_its_arguments_and_status() {
    let script = r#"printf '%s|' $$ "$0" "$@"; exit 42"#;
    let mut command = Command::new(launcher());
    command.args(["--", "sh", "-c", script, "--help", "two words", ""]);
    let child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let (process, output) = (child.id(), child.wait_with_output().unwrap());
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{process}|--help|two words||"));
    assert_eq!(output.status.code(), Some(42));
}

#[test]
fn the_users_variables_are_kept_however_often_it_is_launched() {
    let mut command = Command::new(launcher());
    command.arg("--keep-freed").arg(launcher()).arg("/usr/bin/env").env_clear();
    command.env("LD_PRELOAD", "libm.so.6 libdl.so.2").env("OMPI_MCA_rcache", "grdma");
    let printed = run(command.env("GLIBC_TUNABLES", "glibc.malloc.perturb=1"));
    let mut variables: Vec<_> = printed.lines().collect();
    variables.sort();
    let shim = prefix().canonicalize().unwrap().join("lib/mrcache/libmrcache-shim.so");
    let preload = format!("LD_PRELOAD=libm.so.6 libdl.so.2:{}", shim.display());
    let tunables =
        format!("GLIBC_TUNABLES={}:glibc.malloc.perturb=1", mrcache_report::KEEP_FREED_TUNABLES);
    let expected =
        ["ASAN_OPTIONS=verify_asan_link_order=0", &tunables, &preload, "OMPI_MCA_rcache=grdma"];
    assert_eq!(variables, expected);
}

#[test]
fn a_program_without_a_peer_gets_no_thread_patch_handler_or_further_library() {
    let idle = compiled("idle", &[]);
    for first in ["true", "trap '' PIPE"] {
        let shell = |start: &[&Path]| {
            run(Command::new("sh").args(["-c", &format!("{first}; exec \"$@\""), "sh"]).args(start))
        };
        let launched = shell(&[&launcher(), &idle]);
        assert_eq!(launched, shell(&[&idle]));
        assert_has(&launched, "Threads:\t1\n");
        assert_has(&launched, "patched: 0 KiB");
    }
}

#[test]
fn it_finds_its_libraries_through_a_link_and_after_a_move() {
    let folder = empty_folder("launcher-moved");
    let moved = copy_installation(&folder.join("a prefix"));
    symlink(&moved, folder.join("link")).unwrap();
    let mut command = Command::new(folder.join("link"));
    let maps = run(command.args(["cat", "/proc/self/maps"]).env("MRCACHE_REPORT", "off"));
    assert_has(&maps, "a prefix/lib/mrcache/libmrcache-shim.so");
    assert_has(&maps, "a prefix/lib/mrcache/libmrcache-preload.so");

    fs::remove_file(folder.join("a prefix/lib/mrcache/libmrcache-preload.so")).unwrap();
    let (status, message) = refusal(Command::new(moved).arg("true"));
    assert_eq!(status, 125);
    assert_has(&message, "libmrcache-preload.so: No such file");
    let (status, message) =
        refusal(Command::new(copy_installation(&folder.join("a:b"))).arg("true"));
    assert_eq!(status, 125);
    assert_has(&message, "for a separator");
}

#[test]
fn a_program_is_found_in_the_working_directory_as_mpirun_finds_it() {
    let idle = compiled("idle", &[]);
    let mut command = Command::new(launcher());
    assert_has(
        &run(command.arg(idle.file_name().unwrap()).current_dir(idle.parent().unwrap())),
        "Threads",
    );
}

#[test]
fn each_mistake_gets_a_message_that_names_it() {
    let folder = empty_folder("launcher-mistakes");
    let mut foreign = fs::read("/bin/true").unwrap();
    foreign[18] = 183; // The header now says aarch64.
    fs::write(folder.join("foreign"), foreign).unwrap();
    fs::write(folder.join("text"), "true\n").unwrap();
    let [plain, movable] = ["-static", "-static-pie"].map(|flag| compiled("idle", &[flag]));
    for (arguments, expected, part) in [
        (&[][..], 125, "no program is given"),
        (&["--"], 125, "no program is given"),
        (&["--keep-freed"], 125, "no program is given"),
        (&["-np", "2"], 125, "unknown option `-np`"),
        (&["absent"], 127, "cannot find a program `absent`"),
        (&[""], 127, "cannot find a program ``"),
        (&["./absent"], 127, "./absent: No such file"),
        (&["./text"], 126, "./text: Permission denied"),
        (&["/usr"], 126, "/usr: Permission denied"),
        (&["./foreign"], 126, "another kind of processor"),
        (&[plain.to_str().unwrap()], 126, "linked statically"),
        (&[movable.to_str().unwrap()], 126, "linked statically"),
    ] {
        let (status, message) =
            refusal(Command::new(launcher()).args(arguments).current_dir(&folder));
        assert_has(&message, part);
        assert_eq!(status, expected, "{message}");
    }
    let (status, message) =
        refusal(Command::new(launcher()).arg("true").env("MRCACHE_MAX_BYTES", "lots"));
    assert_eq!(status, 125);
    assert_has(&message, "MRCACHE_MAX_BYTES");
    assert_has(&run(Command::new(launcher()).arg("--help")), "Usage: mrcache-run");
    run(Command::new(launcher()).args(["/lib64/ld-linux-x86-64.so.2", "/bin/true"]));
}

#[test]
fn a_set_user_id_program_is_refused() {
    let ours = empty_folder("launcher-privileges").join("true");
    fs::copy("/bin/true", &ours).unwrap();
    // Root has to give a file away. For any other user, `su` belongs to someone else.
    let given = chown(&ours, Some(65534), None).is_ok().then_some(ours);
    given
        .iter()
        .for_each(|file| fs::set_permissions(file, PermissionsExt::from_mode(0o4755)).unwrap());
    let program = given.unwrap_or("/bin/su".into());
    let (status, message) = refusal(Command::new(launcher()).arg(program).arg("--version"));
    assert_eq!(status, 126);
    assert_has(&message, "set-user-ID");
}
