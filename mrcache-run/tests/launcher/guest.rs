//! Real transfers on Soft-RoCE, with and without the launcher. `.ci/run launcher` runs them.

use crate::rig::{
    Mpi, assert_every_way_is_right, assert_has, compiled, conda, has, launcher, prefix, run_job,
    tool,
};
use std::panic::{self, RefUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

/// Open MPI's flags for a transport, and the line in the report that shows whose cache it used.
struct Transport {
    name: &'static str,
    flags: &'static str,
    in_report: &'static str,
}

const BTL_UCT: Transport = Transport {
    name: "btl uct",
    flags: "--mca pml ob1 --mca btl uct,self --mca btl_uct_memory_domains rxe0 \
            --mca btl_uct_transports rc_verbs,ud_verbs --mca osc rdma,sm",
    in_report: "replaced (grdma); caches made by its transports: 1",
};
const PML_UCX: Transport = Transport {
    name: "pml ucx",
    flags: "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self",
    in_report: "] UCX: fed",
};
const MTL_OFI: Transport = Transport {
    name: "mtl ofi",
    flags: "--mca pml cm --mca mtl ofi --mca btl self",
    in_report: "] libfabric: fed",
};

const CH4_OFI: Transport = Transport {
    name: "ofi",
    flags: "-genv MPIR_CVAR_CH4_NETMOD ofi",
    in_report: "] libfabric: fed (libfabric.so.1)",
};
const CH4_UCX: Transport =
    Transport { name: "ucx", flags: "-genv MPIR_CVAR_CH4_NETMOD ucx", in_report: "] UCX: fed" };
const PLUG_IN: Transport =
    Transport { name: "ofi", flags: "", in_report: "] libfabric: fed (libverbs-" };

/// Debian builds Open MPI 4.1 without btl uct.
const SET_UPS: [(Mpi, &Transport); 5] = [
    (Mpi::Open50, &BTL_UCT),
    (Mpi::Open50, &PML_UCX),
    (Mpi::Open50, &MTL_OFI),
    (Mpi::Open41, &PML_UCX),
    (Mpi::Open41, &MTL_OFI),
];

const SOFT_ROCE: [(&str, &str); 6] = [
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("UCX_TLS", "rc_verbs,ud_verbs,self"),
    ("UCX_IB_GID_INDEX", "1"),
    // UCX 1.13 hangs on Soft-RoCE with this check.
    ("UCX_UD_VERBS_ETH_DGID_CHECK", "n"),
    ("FI_PROVIDER", "verbs;ofi_rxm"),
    ("FI_UNIVERSE_SIZE", "4"),
];
const GUEST: &str = "192.0.2.1";

/// The guest, for one test at a time, since registrations are counted for all its processes.
fn guest() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    assert!(Path::new("/sys/class/infiniband/rxe0").exists(), "this test needs the guest");
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn job(mpi: Mpi, transport: &Transport, is_launched: bool) -> Command {
    let mut command = mpi.job(transport.flags, is_launched);
    command.envs(SOFT_ROCE).current_dir(env::temp_dir());
    // Open MPI 5.0's btl uct spins for ever if UCX's timer takes in the answer to a connection
    // request before it has begun to wait for one. This keeps that timer from firing.
    command.envs((transport.name == BTL_UCT.name).then_some(("UCX_UD_ASYNC_TIMER_TICK", "1000s")));
    // Debian's programs run on either version.
    command.envs((mpi == Mpi::Open50).then(|| ("LD_LIBRARY_PATH", conda("lib"))));
    command
}

/// Without the launcher, Open MPI patches libc beside running threads and now and then crashes one.
/// So such a job gets two more attempts after a signal.
fn past_stock_crashes(is_launched: bool, attempt: impl Fn() -> String + RefUnwindSafe) -> String {
    let is_crash = |text: &String| text.contains("Process received signal");
    for _ in 0..if is_launched { 0 } else { 2 } {
        match panic::catch_unwind(&attempt) {
            Ok(printed) => return printed,
            Err(why) if why.downcast_ref().is_some_and(is_crash) => {}
            Err(why) => panic::resume_unwind(why),
        }
    }
    attempt()
}

/// How many times the kernel has pinned memory for an RDMA device since the last call.
///
/// UCX's own pools are left out. They grow by whole huge pages, as often as the timing has it, and
/// no cache has a say in that.
fn registrations() -> usize {
    registered_lengths().into_iter().filter(|length| length % (2 << 20) != 0).count()
}

/// The length of each registration in any process since the last call.
fn registered_lengths() -> Vec<u64> {
    let script = r#"cd /sys/kernel/tracing
        [ -e trace ] || { mount -t tracefs none . && cd "$PWD" &&
            echo 'p:pins ib_umem_get length=%dx:u64' >kprobe_events && echo 1 >events/kprobes/pins/enable; } &&
        cat trace && echo >trace"#;
    let trace = testkit::run(Command::new("sh").args(["-c", script]));
    let lengths = trace.lines().filter_map(|line| line.split_once("length="));
    lengths.map(|(_, length)| length.parse().unwrap()).collect()
}

/// `job`, to be run by a user without privileges, and by `wrapper` if there is one.
fn as_ordinary_user(job: &Command, wrapper: Option<PathBuf>) -> Command {
    // These changes end with the guest.
    let script = r#"for folder in "$1" "$2" "$3"; do
            while [ "$folder" != / ]; do chmod a+x "$folder"; folder=$(dirname "$folder"); done
        done
        shift 3; mkdir -p /run/user && chmod 1777 /run/user /dev/shm && ulimit -l unlimited && cd /run/user &&
        HOME=$PWD TMPDIR=$PWD exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@""#;
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).args([tool(""), prefix().into(), testkit::scratch_dir("")]);
    command.args(wrapper).arg(job.get_program()).args(job.get_args());
    command.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// `job`, which is allowed to find wrong bytes.
fn whatever_it_finds(job: &Command) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#""$@" || [ $? = 1 ]"#, "sh"]).arg(job.get_program()).args(job.get_args());
    command.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(env::temp_dir());
    command
}

/// The programs of these tests are compiled here, because that is slow in the guest.
#[test]
fn the_programs_for_the_guest_compile() {
    compiled("in_container", &[]);
    for mpi in [Mpi::Open41, Mpi::Open50, Mpi::Mpich43].into_iter().filter(|mpi| mpi.is_here()) {
        assert!(mpi.compiled("kinds", &[]).exists() && mpi.check()[0].exists());
    }
}

macro_rules! ordinary_user_tests {
    ($($name:ident: $mpi:ident, $transport:ident;)*) => {$(
        #[test]
        #[ignore = "needs the guest"]
        fn $name() {
            registers_once_for_each_buffer_and_each_replacement(Mpi::$mpi, &$transport);
        }
    )*};
}

ordinary_user_tests! {
    an_ordinary_user_on_btl_uct: Open50, BTL_UCT;
    an_ordinary_user_on_pml_ucx: Open50, PML_UCX;
    an_ordinary_user_on_mtl_ofi: Open50, MTL_OFI;
    an_ordinary_user_on_mpich_with_ofi: Mpich43, CH4_OFI;
    an_ordinary_user_on_mpich_with_ucx: Mpich43, CH4_UCX;
    an_ordinary_user_on_intel_mpi: Intel, PLUG_IN;
}

/// The second run is as in a container, and also keeps freed blocks.
fn registers_once_for_each_buffer_and_each_replacement(mpi: Mpi, transport: &Transport) {
    let _guest = guest();
    for is_second in [false, true] {
        let mut job = job(mpi, transport, true);
        job.args(is_second.then_some("--keep-freed")).arg(mpi.compiled("kinds", &[]));
        registered_lengths();
        let wrapper = is_second.then(|| compiled("in_container", &[]));
        let printed = run_job(&mut as_ordinary_user(&job, wrapper));
        // As in kinds.c. A cache may round a buffer up to pages.
        let lengths = registered_lengths();
        let counts = [0, 1, 2, 3, 4, 5, 6].map(|kind| {
            let exact = (260 + 16 * kind) << 10;
            lengths.iter().filter(|length| (exact..=exact + 4096).contains(*length)).count()
        });
        println!("{mpi:?}, {}: {counts:?}", transport.name);
        assert_has(&printed, "stale sends: 0\n");
        assert_has(&printed, transport.in_report);
        let numbers = printed.split("verbs registrations: ").skip(1);
        let reported = numbers.map(|it| it.split(',').next().unwrap().parse::<usize>().unwrap());
        // The kernel also pins the queues of some devices.
        assert!((counts.iter().sum()..=lengths.len()).contains(&reported.sum()), "{printed}");
        // On libfabric, MPICH registers the whole window as it makes it, and that serves the sends.
        let for_window = usize::from(transport.flags != CH4_OFI.flags);
        assert_eq!(counts[..6], [1, 2, 2, 1, 1, for_window], "{printed}");
        assert!(if is_second { counts[6] <= 3 } else { counts[6] == 30 }, "{printed}");
        assert_eq!(printed.contains("--keep-freed"), !is_second, "{printed}");
        assert_eq!(printed.matches("] uncached: 0").count(), 2, "{printed}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn without_monitors_libfabric_registers_for_each_send() {
    let _guest = guest();
    let mut job = job(Mpi::Open41, &MTL_OFI, true);
    job.arg(Mpi::Open41.compiled("kinds", &[])).env("MRCACHE_MONITORS", "none");
    registered_lengths();
    let printed = run_job(&mut job);
    assert_has(&printed, "stale sends: 0\n");
    assert_has(&printed, "] libfabric: off");
    // Both ranks register for each of the 30 sends from the heap.
    assert_eq!(registered_lengths().iter().filter(|it| **it == 260 << 10).count(), 60);
}

/// Runs a program without the launcher and with it. `check` gets the output of each run.
fn registers_no_more_than_stock(
    mpi: Mpi,
    transport: &Transport,
    program: &str,
    check: impl Fn(&str),
) {
    let [stock, ours] = [false, true].map(|is_launched| {
        let printed = past_stock_crashes(is_launched, || {
            registrations();
            let mut command = job(mpi, transport, is_launched);
            // Otherwise it depends on the heap's random layout whether `free` unmaps a large buffer.
            run_job(command.env("MALLOC_MMAP_THRESHOLD_", "65536").args(program.split_whitespace()))
        });
        check(&printed);
        assert_eq!(printed.contains(transport.in_report), is_launched, "{printed}");
        registrations()
    });
    let name = program.split_whitespace().next().unwrap();
    println!(
        "{name}, {mpi:?}, {}: {stock} registrations, {ours} under the launcher",
        transport.name
    );
    assert!(0 < ours && ours <= stock);
}

#[test]
#[ignore = "needs the guest"]
fn every_way_of_replacing_pages_gives_right_bytes_and_some_do_not_without_the_launcher() {
    let _guest = guest();
    let sends = SET_UPS.into_iter().chain([(Mpi::Intel, &PLUG_IN)]).map(|it| (it.0, it.1, None));
    for (mpi, transport, flag) in sends.chain([(Mpi::Open50, &BTL_UCT, Some("--put"))]) {
        let [stock, ours] = [false, true].map(|is_launched| {
            past_stock_crashes(is_launched, || {
                let mut job = job(mpi, transport, is_launched);
                run_job(&mut whatever_it_finds(job.args(mpi.check()).args(flag)))
            })
        });
        let wrong = stock.lines().find(|line| line.starts_with("wrong bytes")).expect(&stock);
        println!("{mpi:?}, {}, {flag:?}, without the launcher: {wrong}", transport.name);
        assert_ne!(wrong, "wrong bytes after: none.");
        assert_every_way_is_right(&ours);
        assert_has(&ours, transport.in_report);
    }
}

#[test]
#[ignore = "needs the guest"]
fn netpipe_passes_its_integrity_check() {
    let _guest = guest();
    assert!(has(&["/usr/bin/NPopenmpi"]));
    for (mpi, transport) in SET_UPS {
        let program = "NPopenmpi -u 1048576 -n 5 -p 0 -i -o np.out";
        registers_no_more_than_stock(mpi, transport, program, |printed| {
            assert_eq!(printed.matches("Integrity check passed").count(), 36, "{printed}");
        });
    }
}

/// Its count of registrations varies from run to run, so that is not compared.
#[test]
#[ignore = "needs the guest"]
fn hpcc_succeeds() {
    let _guest = guest();
    let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").unwrap();
    // The example's problem has 1,000 rows, on a grid of 2 by 2.
    let input = example
        .replace("1000         Ns", "256          Ns")
        .replace("2            Ps", "1            Ps");
    fs::write(env::temp_dir().join("hpccinf.txt"), input).unwrap();
    // It moves gigabytes, which takes longer than the watchdog allows. The guest has its own limit.
    let output = job(Mpi::Open50, &BTL_UCT, true).arg("hpcc").output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    println!("{report}");
    assert!(output.status.success());
    assert_has(&report, BTL_UCT.in_report);
    assert_has(&fs::read_to_string(env::temp_dir().join("hpccoutf.txt")).unwrap(), "Success=1");
}

/// Runs a server under the launcher, and a client once the server listens on `port`.
fn server_and_client(program: &str, port: u16) -> String {
    let script = format!(
        "\"$0\" {program} & until ss -Hltn 'sport = {port}' | grep -q .; do kill -0 $! || exit; sleep 0.2; done
         \"$0\" {program} {GUEST} && wait $!"
    );
    let mut command = Command::new("sh");
    command.args(["-c", &script]).arg(launcher()).envs(SOFT_ROCE).env("MRCACHE_REPORT", "stderr");
    run_job(&mut command)
}

#[test]
#[ignore = "needs the guest"]
fn the_peers_own_benchmarks_pass() {
    let _guest = guest();
    let printed = server_and_client("ucx_perftest -t tag_bw -s 1048576 -n 20 -w 2 -f", 13337);
    assert_eq!(printed.matches("] UCX: fed (ucp_rcache)").count(), 2, "{printed}");
    let printed =
        server_and_client("fi_pingpong -p 'verbs;ofi_rxm' -e rdm -S 1048576 -I 20 -c", 47592);
    assert_eq!(printed.matches("] libfabric: fed").count(), 2, "{printed}");
}
