//! Real transfers on Soft-RoCE, with and without the launcher. `.ci/run launcher` runs them.

use crate::rig::{Mpi, assert_has, conda, has, launcher, run_job};
use std::panic::{self, RefUnwindSafe};
use std::path::Path;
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
            --mca btl_uct_transports rc_verbs,ud_verbs --mca osc rdma",
    in_report: "grdma replaced; caches made by its transports: 1",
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

/// Debian builds Open MPI 4.1 without btl uct.
const SET_UPS: [(Mpi, &Transport); 5] = [
    (Mpi::Open50, &BTL_UCT),
    (Mpi::Open50, &PML_UCX),
    (Mpi::Open50, &MTL_OFI),
    (Mpi::Open41, &PML_UCX),
    (Mpi::Open41, &MTL_OFI),
];

const SOFT_ROCE: [(&str, &str); 5] = [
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
    let script = r#"cd /sys/kernel/tracing
        [ -e trace ] || { mount -t tracefs none . && cd "$PWD" &&
            echo 'p:pins ib_umem_get length=%dx:u64' >kprobe_events && echo 1 >events/kprobes/pins/enable; } &&
        cat trace && echo >trace"#;
    let trace = testkit::run(Command::new("sh").args(["-c", script]));
    let lengths = trace.lines().filter_map(|line| line.split_once("length="));
    lengths.filter(|(_, length)| length.parse::<u64>().unwrap() % (2 << 20) != 0).count()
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
    let sends = SET_UPS.into_iter().map(|(mpi, transport)| (mpi, transport, "send"));
    for (mpi, transport, how) in sends.chain([(Mpi::Open50, &BTL_UCT, "put")]) {
        let ways = mpi.compiled("ways", &[]);
        let [stock, ours] = [false, true].map(|it| {
            past_stock_crashes(it, || run_job(job(mpi, transport, it).arg(&ways).arg(how)))
        });
        let wrong = stock.lines().find(|line| line.starts_with("wrong bytes")).expect(&stock);
        println!("{mpi:?}, {}, {how}, without the launcher: {wrong}", transport.name);
        assert_ne!(wrong, "wrong bytes after: none.");
        assert_has(&ours, "wrong bytes after: none.");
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
    assert_eq!(printed.matches("] UCX: fed").count(), 2, "{printed}");
    let printed =
        server_and_client("fi_pingpong -p 'verbs;ofi_rxm' -e rdm -S 1048576 -I 20 -c", 47592);
    assert_eq!(printed.matches("] libfabric: fed").count(), 2, "{printed}");
}
