//! Runs each peer in each arrangement, and compares the outcome with docs/coexistence.md.

use crate::caches::{Looks, Ours, Theirs, config, ours};
use crate::plugin::{Peer, are_ready, in_process, is_guest};
use crate::ways::{self, Case, INLINE, MOVE_ONTO, WAYS};
use conformance::{Judge, UringJudge, VerbsJudge};
use mrcache::monitor::{AddrRange, subscribe};
use mrcache_peers::{feed_libfabric, feed_ucx};
use std::collections::BTreeSet;
use std::fs;
use std::sync::Mutex;
use testkit::{scratch_dir, workspace_root};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrangement {
    Alone,
    PeerFirst,
    PeerSecond,
    /// As `PeerSecond`, and our cache also runs `uffd`.
    Thorough,
    /// Our cache runs the `ucx` monitor.
    Listening,
    FedUcx {
        hooks: bool,
    },
    FedLibfabric {
        monitors: &'static str,
    },
}
use Arrangement::*;

impl Arrangement {
    fn name(self) -> String {
        match self {
            Alone => "alone".into(),
            PeerFirst => "started before us".into(),
            PeerSecond => "started after us".into(),
            Thorough => "started after us, our `monitors=memhooks+uffd`".into(),
            Listening => "under our `monitors=ucx`".into(),
            FedUcx { hooks } => format!("fed, its own hooks {}", if hooks { "on" } else { "off" }),
            FedLibfabric { monitors } => format!("fed, `monitors={monitors}`"),
        }
    }

    fn our_monitors(self) -> &'static str {
        match self {
            Listening => "ucx",
            Thorough => "memhooks+uffd",
            _ => "auto",
        }
    }

    fn variables(self) -> &'static [(&'static str, &'static str)] {
        if self == (FedUcx { hooks: false }) { &[("UCX_MEM_MMAP_HOOK_MODE", "none")] } else { &[] }
    }
}

/// The numbers of the ways after which a cache was stale.
type Stale = BTreeSet<usize>;

/// Holds the dispatch thread up, so that libfabric's freshness cannot come from a lucky race.
static DISPATCH: Mutex<()> = Mutex::new(());

/// This UCX drops the target's address, and makes the call with whatever is in its place.
fn is_broken(peer: Peer, way: usize) -> bool {
    (peer, way) == (Peer::OldUcx, MOVE_ONTO)
}

fn try_every_way<const N: usize>(peer: Peer, caches: [&dyn Looks; N]) -> [Stale; N] {
    let mut stale = [const { Stale::new() }; N];
    for (number, (_, prepare)) in (1..).zip(WAYS) {
        if is_broken(peer, number) {
            continue;
        }
        let case = prepare();
        caches.iter().for_each(|cache| cache.prime(case.addr));
        let _held_up = DISPATCH.lock();
        (case.change)();
        for (cache, stale) in caches.iter().zip(&mut stale) {
            stale.extend((!cache.is_fresh(case.addr)).then_some(number));
        }
    }
    stale
}

/// The hardest order: an entry is cached, libc's code changes, and the next thing that the cache
/// sees is a request for that entry, whose pages are gone.
pub fn stays_fresh_across<T>(cache: &dyn Looks, patching: impl FnOnce() -> T) -> T {
    stays_fresh_after(ways::unmap(), cache, patching)
}

fn stays_fresh_after<T>(case: Case, cache: &dyn Looks, patching: impl FnOnce() -> T) -> T {
    cache.prime(case.addr);
    let result = patching();
    (case.change)();
    assert!(cache.is_fresh(case.addr), "the first request after the patching is stale");
    result
}

/// Returns where our cache was stale, if there is one, and where theirs was.
fn play<J: Judge>(peer: Peer, arrangement: Arrangement) -> [Stale; 2] {
    let _brake = matches!(arrangement, FedLibfabric { .. })
        .then(|| subscribe(AddrRange::ALL, |_| drop(DISPATCH.lock())).unwrap());
    let monitors = arrangement.our_monitors();
    let (cache, theirs): (_, Theirs) = match arrangement {
        Alone => return [Stale::new(), try_every_way(peer, [&peer.open()])[0].clone()],
        PeerFirst | Listening => {
            let theirs = peer.open();
            (stays_fresh_across(&theirs, || Ours::<J>::open(monitors)), theirs)
        }
        PeerSecond | Thorough | FedUcx { .. } | FedLibfabric { .. } => {
            let cache = Ours::<J>::open(monitors);
            let theirs = stays_fresh_across(&cache, || {
                match arrangement {
                    FedUcx { .. } => feed_ucx().unwrap(),
                    FedLibfabric { monitors } => feed_libfabric(&config(monitors)).unwrap(),
                    _ => {}
                }
                peer.open()
            });
            (cache, theirs)
        }
    };
    let [stale_there, mut stale_here] = try_every_way(peer, [&theirs, &cache]);
    stays_fresh_across(&cache, || theirs.close());
    stale_here.extend(&try_every_way(peer, [&cache])[0]);
    assert_eq!(cache.monitors().join("+"), monitors.replace("auto", "memhooks"));
    [stale_here, stale_there]
}

fn show(stale: &Stale) -> String {
    let numbers: Vec<_> = stale.iter().map(usize::to_string).collect();
    if numbers.is_empty() { "none".into() } else { numbers.join(", ") }
}

fn rows_in_docs(is_wanted: impl Fn(&str) -> bool) -> String {
    let docs = fs::read_to_string(workspace_root().join("docs/coexistence.md")).unwrap();
    let first_cell = |line: &str| line.strip_prefix("| ")?.split(" |").next().map(&is_wanted);
    docs.lines()
        .filter(|line| first_cell(line) == Some(true))
        .flat_map(|line| [line, "\n"])
        .collect()
}

fn check<J: Judge>(peer: Peer, more: &[Arrangement]) {
    if !are_ready(&[peer]) {
        return;
    }
    let arrangements = [&[Alone, PeerFirst, PeerSecond, Thorough], more].concat();
    let file = scratch_dir("coexistence").join(format!("{peer:?}.txt"));
    let (mut rows, mut faults, mut alone) = (String::new(), Vec::new(), Stale::new());
    for (part, &arrangement) in arrangements.iter().enumerate() {
        in_process(peer, part, arrangement.variables(), |part| {
            fs::write(&file, play::<J>(peer, arrangements[part]).each_ref().map(show).join("\n"))
                .unwrap();
        });
        let text = fs::read_to_string(&file).unwrap();
        let (here, there) = text.split_once('\n').unwrap();
        let cell = if arrangement == Alone { "" } else { here };
        rows += &format!("| {} | {} | {cell} | {there} |\n", peer.name(), arrangement.name());

        let [here, there]: [Stale; 2] =
            [here, there].map(|list| list.split(", ").filter_map(|it| it.parse().ok()).collect());
        let mut require = |holds: bool, fault: &str| {
            faults.extend((!holds).then(|| format!("{}: {fault}", arrangement.name())));
        };
        if arrangement == Alone {
            require(there.contains(&INLINE) != (peer == Peer::Mrcache), "the judge is wrong");
            alone = there;
            continue;
        }
        require(there.is_subset(&alone), "theirs is staler than without us");
        require(arrangement == Listening || here.is_empty(), "ours is stale");
        if matches!(arrangement, FedUcx { .. } | FedLibfabric { .. }) {
            require(there.is_empty(), "a fed cache is stale");
        }
    }
    assert!(faults.is_empty(), "{faults:#?}\n{rows}");
    let written = rows_in_docs(|cell| cell == peer.name());
    assert!(written == rows, "docs/coexistence.md must have these rows:\n{rows}");
}

const WITH_UCX: &[Arrangement] = &[Listening, FedUcx { hooks: true }, FedUcx { hooks: false }];

#[test]
fn ucx_1_13() {
    check::<UringJudge>(Peer::OldUcx, WITH_UCX);
}

#[test]
fn ucx_1_22() {
    check::<UringJudge>(Peer::NewUcx, WITH_UCX);
}

#[test]
fn open_mpi() {
    check::<UringJudge>(Peer::OpenMpi, &[]);
}

#[test]
fn a_second_copy_of_mrcache() {
    check::<UringJudge>(Peer::Mrcache, &[]);
}

#[test]
#[ignore = "needs the guest"]
fn libfabric() {
    let fed = ["auto", "memhooks+uffd"].map(|monitors| FedLibfabric { monitors });
    if is_guest() {
        check::<VerbsJudge>(Peer::Libfabric, &fed);
    }
}

#[test]
fn every_way_is_heard_between_a_peers_patching_and_the_next_request() {
    let peers = [Peer::OldUcx, Peer::NewUcx, Peer::OpenMpi, Peer::Mrcache];
    let rounds = peers.map(|peer| (1..=INLINE).map(move |way| (peer, way))).into_iter().flatten();
    let rounds: Vec<_> = rounds.filter(|&(peer, way)| !is_broken(peer, way)).collect();
    if are_ready(&peers) {
        for (part, &(peer, _)) in rounds.iter().enumerate() {
            in_process(peer, part, &[], |part| {
                let (peer, (name, prepare)) = (rounds[part].0, WAYS[rounds[part].1 - 1]);
                println!("{}: {name}", peer.name());
                let cache = ours("auto");
                stays_fresh_after(prepare(), &cache, || peer.open()).close();
            });
        }
    }
}

#[test]
fn the_docs_number_the_ways_as_the_tests_do() {
    let rows: String =
        (1..).zip(WAYS).map(|(n, (name, _))| format!("| {n} | {name} |\n")).collect();
    let written = rows_in_docs(|cell| cell.parse::<usize>().is_ok());
    assert!(written == rows, "docs/coexistence.md must have these rows:\n{rows}");
}
