//! The C interface, from C.

use mrcache_ctest::{build, compile, has_pins, prefix, run_cases, shared_library};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use testkit::run;

#[test]
fn each_function_does_its_job() {
    run_cases(&build("mrcache-c/tests/c/caching.c", &[]));
}

#[test]
fn requests_in_the_background_end_in_a_poll_or_a_callback() {
    run_cases(&build("mrcache-c/tests/c/background.c", &[]));
}

#[test]
fn bad_input_gets_a_code_and_a_text() {
    run_cases(&build("mrcache-c/tests/c/refusals.c", &[]));
}

#[test]
fn registrars_declare_their_devices_and_requests_bring_options() {
    run_cases(&build("mrcache-c/tests/c/declared.c", &[]));
}

#[test]
fn the_adapters_stand_in_for_their_peers_caches() {
    if has_pins() {
        run_cases(&build("mrcache-c/tests/c/adapters.c", &[]));
    }
}

#[test]
fn the_inline_functions_do_as_the_librarys() {
    run_cases(&build("mrcache-c/tests/c/inline.c", &[]));
    run_cases(&build("mrcache-c/tests/c/inline.c", &["-DMRCACHE_NO_INLINE"]));
}

#[test]
fn exits_forks_and_dying_threads_are_safe() {
    if has_pins() {
        run_cases(&build("mrcache-c/tests/c/lifetime.c", &[]));
    }
}

#[test]
fn a_failed_malloc_never_aborts() {
    if has_pins() {
        run_cases(&build("mrcache-c/tests/c/no_memory.c", &[]));
    }
}

#[test]
fn a_failed_malloc_never_ends_a_program_that_loads_the_library() {
    let library = format!("-DLIBRARY={:?}", shared_library());
    run_cases(&compile("mrcache-c/tests/c/loaded.c", &[&library, "-ldl"]));
}

#[test]
fn the_example_is_fresh_and_goes_stale_when_nothing_reports() {
    if has_pins() {
        let program = build("examples/c/send.c", &[]);
        assert!(run(&mut Command::new(&program)).ends_with(" hits=180 misses=20\n"));
        let blind = Command::new(&program).arg("monitors=manual").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&blind.stderr), "error: wrong bytes arrived\n");
    }
}

const PLUGIN: &str = "mrcache-c/tests/c/plugin.c";

fn host(options: &str) -> Command {
    let mut command = Command::new(compile("mrcache-c/tests/c/host.c", &["-ldl"]));
    command.arg(options);
    command
}

fn plugin_on_the_shared_library() -> PathBuf {
    build(PLUGIN, &["-shared", "-fPIC"])
}

fn plugin_with_its_own_copy(args: &[&str]) -> PathBuf {
    let archive = prefix().join("lib/libmrcache.a").display().to_string();
    let own = ["-shared", "-fPIC", &archive, "-Wl,--exclude-libs,libmrcache.a", "-ldl", "-lm"];
    compile(PLUGIN, &[&own, args].concat())
}

#[test]
fn hook_into_nowhere() {
    if has_pins() {
        for plugin in [plugin_on_the_shared_library(), plugin_with_its_own_copy(&[])] {
            for options in ["monitors=memhooks", "monitors=uffd"] {
                run(host(options).arg(&plugin));
            }
        }
    }
}

#[test]
fn hook_into_nowhere_crashes_a_library_that_can_be_unloaded() {
    if has_pins() {
        let plugin = plugin_with_its_own_copy(&["-DUNLOADABLE", "-Wl,--wrap=dlopen"]);
        let output = host("monitors=memhooks").arg(plugin).output().unwrap();
        assert_eq!(output.stdout, b"unloading\n", "{output:?}");
        assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
    }
}

#[test]
fn two_copies_in_one_process_are_both_fresh() {
    if has_pins() {
        let (shared, own) = (plugin_on_the_shared_library(), plugin_with_its_own_copy(&[]));
        for options in ["monitors=memhooks", ""] {
            run(host(options).args([&shared, &own]));
            run(host(options).args([&own, &shared]));
        }
    }
}
