//! The list of patchers.

use crate::caches::ours;
use crate::plugin::{Peer, plain, with};
use mrcache_peers::PatcherKind::{self, Mrcache, OpenMpi, Ucx, Unknown};
use mrcache_peers::patchers;

const ALL: &str = "mmap munmap mremap madvise shmat shmdt brk sbrk";

#[track_caller]
fn assert_found(expected: &[(PatcherKind, &str)]) {
    let found = patchers().unwrap();
    let found: Vec<_> = found.iter().map(|it| (it.kind(), it.functions().join(" "))).collect();
    assert_eq!(found.iter().map(|(kind, names)| (*kind, &**names)).collect::<Vec<_>>(), expected);
}

#[test]
fn our_own_hooks_are_not_listed() {
    testkit::isolated(|| {
        assert_found(&[]);
        monitor_memhooks::MONITOR.start().unwrap();
        assert_found(&[]);
    });
}

#[test]
fn each_patcher_is_listed_with_what_it_still_holds() {
    with(&[Peer::OldUcx, Peer::OpenMpi, Peer::Mrcache], &[], || {
        let (_copy, _cache) = (Peer::Mrcache.open(), ours("auto"));
        assert_found(&[(Mrcache, "")]);
        let _ucx = Peer::OldUcx.open();
        assert_found(&[(Ucx, ALL), (Mrcache, "")]);
        let _mpi = Peer::OpenMpi.open();
        assert_found(&[(OpenMpi, ALL.trim_end_matches(" sbrk")), (Ucx, "sbrk"), (Mrcache, "")]);
        let line = patchers().unwrap()[1].to_string();
        assert!(line.starts_with("UCX (/") && line.ends_with("libucm.so.0.0.0): sbrk"), "{line}");
    });
}

#[test]
fn ucx_is_found_when_it_patches_relocations() {
    with(&[Peer::NewUcx], &[("UCX_MEM_MMAP_HOOK_MODE", "reloc")], || {
        let _ucx = Peer::NewUcx.open();
        let found = patchers().unwrap();
        assert!(found.len() == 1 && found[0].kind() == Ucx, "{found:?}");
    });
}

#[test]
fn a_preloaded_library_is_unknown() {
    let library = plain("interposer");
    with(&[Peer::Mrcache], &[("LD_PRELOAD", library.to_str().unwrap())], || {
        assert_found(&[(Unknown, "munmap")]);
        assert_eq!(patchers().unwrap()[0].library(), Some(&*library.canonicalize().unwrap()));
    });
}
