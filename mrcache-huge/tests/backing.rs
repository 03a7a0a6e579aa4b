//! What backing does to real memory, as the kernel reports it. Each test has a process of its own.

use monitor_range::{AddrRange, page_size};
use mrcache_huge::{HugePages, Scope};
use std::sync::Barrier;
use std::{fs, ptr, thread};
use testkit::{deny, isolated};

const MIB: usize = 1 << 20;
const LEN: usize = 64 * MIB;

/// A mapping between two inaccessible pages, so that it merges with no other.
struct Memory(AddrRange);

impl Memory {
    fn new(sharing: libc::c_int) -> Self {
        let (flags, page) = (libc::MAP_ANONYMOUS | sharing, page_size());
        // SAFETY: the second mapping lies inside the first, which is new.
        let start = unsafe {
            let room = libc::mmap(ptr::null_mut(), LEN + 2 * page, 0, flags, -1, 0);
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            libc::mmap(room.add(page), LEN, rights, flags | libc::MAP_FIXED, -1, 0)
        };
        assert_ne!(start, libc::MAP_FAILED);
        Self(AddrRange::saturating(start as usize, LEN))
    }

    fn private() -> Self {
        Self::new(libc::MAP_PRIVATE)
    }

    fn part(&self, offset: usize, len: usize) -> AddrRange {
        AddrRange::saturating(self.0.start() + offset, len)
    }

    fn byte(&self, offset: usize) -> *mut u8 {
        (self.0.start() + offset) as _
    }

    fn write(&self, offset: usize, value: u8) {
        // SAFETY: the byte is ours.
        unsafe { self.byte(offset).write_volatile(value) };
    }

    fn read(&self, offset: usize) -> u8 {
        // SAFETY: as above.
        unsafe { self.byte(offset).read_volatile() }
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the memory is ours.
        assert_eq!(unsafe { libc::madvise(self.byte(0).cast(), LEN, advice) }, 0);
    }

    /// A field of `smaps`. It panics unless the memory is still one mapping.
    fn field(&self, name: &str) -> String {
        let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
        let ours = smaps.split_once(&format!("{:x}-{:x} ", self.0.start(), self.0.end()));
        let lines = ours.expect("the mapping has been split").1.lines();
        lines.filter_map(|line| line.strip_prefix(name)).next().unwrap().trim().into()
    }

    fn size(&self, name: &str) -> usize {
        self.field(name).trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }

    /// The bytes in huge pages. Shared ones show only in a mapping that is aligned like its offset.
    fn huge_bytes(&self) -> usize {
        if !self.field("VmFlags:").contains("sh") {
            return self.size("AnonHugePages:");
        }
        let (room, flags) = (testkit::Pages::new(2 * LEN / page_size()), libc::MREMAP_MAYMOVE);
        let second = Self(AddrRange::saturating(room.addr.next_multiple_of(2 * MIB), LEN));
        // SAFETY: the new mapping lies in our own room, and the old one stays.
        unsafe {
            libc::mremap(self.byte(0).cast(), 0, LEN, flags | libc::MREMAP_FIXED, second.byte(0))
        };
        second.advise(libc::MADV_POPULATE_READ);
        second.size("ShmemPmdMapped:")
    }

    fn resident_pages(&self) -> Vec<bool> {
        let mut states = vec![0_u8; LEN / page_size()];
        // SAFETY: there is a byte for each page.
        assert_eq!(unsafe { libc::mincore(self.byte(0).cast(), LEN, states.as_mut_ptr()) }, 0);
        states.into_iter().map(|state| state & 1 != 0).collect()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        unsafe { libc::munmap(self.byte(0).cast(), LEN) };
    }
}

/// Runs `body` in a process of its own, on a machine that gives huge pages only on request.
/// Elsewhere it checks what holds under the other settings.
fn on_madvise(body: impl FnOnce()) {
    let setting = |name| fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}"));
    if setting("hpage_pmd_size").is_ok_and(|it| it.trim() != "2097152") {
        return testkit::skip("huge pages do not have 2 MiB here");
    }
    isolated(|| {
        mrcache_process::keep_library_loaded().unwrap();
        let is_advised = setting("enabled").is_ok_and(|it| it.contains("[madvise]"));
        if is_advised && mrcache_process::kernel_version() >= Some((6, 1)) {
            return body();
        }
        let memory = Memory::private();
        back(Scope::Allowed, memory.part(0, LEN / 2));
        assert!(memory.size("Rss:") <= LEN / 2);
        if setting("enabled").is_ok_and(|it| it.contains("[never]")) {
            assert_eq!(memory.size("AnonHugePages:"), 0);
        }
    });
}

fn back(scope: Scope, range: AddrRange) {
    assert!(HugePages::new(scope, true, true).prepare(range).is_none());
}

/// The kernel leaves out a block whose page is busy, and other processes take the free huge pages.
fn assert_sometimes(attempt: impl Fn() -> bool) {
    assert!((0..20).any(|_| attempt()), "it was never backed");
}

fn assert_backs_only_the_request() {
    assert_sometimes(|| {
        let memory = Memory::private();
        let (flags, request) = (memory.field("VmFlags:"), memory.part(3 * MIB + 5, 50 * MIB));
        memory.write(21 * MIB, 7);
        back(Scope::Allowed, request);

        assert_eq!(memory.field("VmFlags:"), flags);
        for (index, is_resident) in memory.resident_pages().into_iter().enumerate() {
            assert!(
                !is_resident || request.overlaps(memory.part(index * page_size(), page_size()))
            );
        }
        let huge = memory.size("AnonHugePages:");
        for offset in (0..LEN).step_by(page_size()) {
            assert_eq!(memory.read(offset), if offset == 21 * MIB { 7 } else { 0 });
        }
        // The two ends and the block that was written have small pages.
        huge >= 46 * MIB
    });
}

#[test]
fn a_request_gets_huge_pages_and_nothing_else_changes() {
    on_madvise(assert_backs_only_the_request);
}

#[test]
fn it_works_where_a_container_denies_userfaultfd() {
    on_madvise(|| {
        deny(libc::SYS_userfaultfd, libc::EPERM);
        deny(libc::SYS_get_mempolicy, libc::EPERM);
        assert_backs_only_the_request();
    });
}

#[test]
fn memory_that_was_discarded_is_backed_again() {
    on_madvise(|| {
        assert_sometimes(|| {
            let memory = Memory::private();
            (0..LEN).step_by(MIB).for_each(|offset| memory.write(offset, 1));
            memory.advise(libc::MADV_DONTNEED);
            back(Scope::Allowed, memory.0);
            memory.size("AnonHugePages:") >= 40 * MIB
        });
    });
}

#[test]
fn a_store_that_races_with_it_is_kept() {
    on_madvise(|| {
        for round in 0..10 {
            let (memory, start) = (Memory::private(), Barrier::new(3));
            let offsets = || (0..LEN).step_by(3 * MIB).rev();
            thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| (start.wait(), back(Scope::Allowed, memory.0)));
                }
                start.wait();
                thread::sleep(std::time::Duration::from_micros(300 * round));
                offsets().for_each(|offset| memory.write(offset, 9));
            });
            assert!(offsets().all(|offset| memory.read(offset) == 9));
            assert!(memory.size("Rss:") <= LEN);
        }
    });
}

#[test]
fn written_memory_is_left_as_it_is() {
    on_madvise(|| {
        let memory = Memory::private();
        (0..LEN).step_by(page_size()).for_each(|offset| memory.write(offset, 1));
        back(Scope::Allowed, memory.0);
        assert_eq!(memory.size("AnonHugePages:"), 0);
    });
}

#[test]
fn each_refusal_of_huge_pages_is_obeyed() {
    const MPOL_INTERLEAVE: usize = 3;
    type Refuse = fn(*mut u8) -> libc::c_long;
    // SAFETY: each call only sets a policy.
    let refusals: [Refuse; 4] = unsafe {
        [
            |start| libc::madvise(start.cast(), LEN, libc::MADV_NOHUGEPAGE).into(),
            |_| libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize).into(),
            |_| libc::syscall(libc::SYS_set_mempolicy, MPOL_INTERLEAVE, &1_usize, 8_usize),
            |start| {
                libc::syscall(libc::SYS_mbind, start, LEN, MPOL_INTERLEAVE, &1_usize, 8_usize, 0)
            },
        ]
    };
    on_madvise(|| {
        for refuse in refusals {
            for sharing in [libc::MAP_PRIVATE, libc::MAP_SHARED] {
                testkit::in_fork(|| {
                    let memory = Memory::new(sharing);
                    // A kernel without NUMA has no policy to obey.
                    if refuse(memory.byte(0)) == 0 {
                        back(Scope::Shared, memory.0);
                        assert_eq!(memory.huge_bytes(), 0);
                    }
                });
            }
        }
    });
}

#[test]
fn where_huge_pages_are_refused_several_threads_take_the_faults() {
    on_madvise(|| {
        let memory = Memory::private();
        memory.advise(libc::MADV_NOHUGEPAGE);
        back(Scope::Allowed, memory.0);
        let has_threads = mrcache_process::parallel::parallelism() > 1;
        assert_eq!(memory.size("Rss:") >= 60 * MIB, has_threads);
    });
}

#[test]
fn nothing_is_touched_if_it_is_off_or_the_pin_is_going_to_fail() {
    on_madvise(|| {
        let memory = Memory::private();
        back(Scope::Off, memory.0);
        back(Scope::Allowed, memory.part(0, LEN + page_size()));
        testkit::drop_privileges(8 << 20);
        back(Scope::Allowed, memory.0);
        assert_eq!(memory.size("Rss:"), 0);
    });
}

#[test]
fn shared_memory_gets_huge_pages_if_the_setting_or_the_machine_says_so() {
    on_madvise(|| {
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
        let memory = Memory::new(libc::MAP_SHARED);
        back(Scope::Allowed, memory.0);
        if setting.as_ref().unwrap().contains("[never]") {
            // The threads only take its faults.
            let has_threads = mrcache_process::parallel::parallelism() > 1;
            assert_eq!((memory.size("Rss:") >= 60 * MIB, memory.huge_bytes()), (has_threads, 0));
        }
        let memory = Memory::new(libc::MAP_SHARED);
        assert!(HugePages::new(Scope::Allowed, false, true).prepare(memory.0).is_some());
        assert_eq!(memory.size("Rss:"), 0, "the registrar is not known to pin");
        assert_sometimes(|| {
            let memory = Memory::new(libc::MAP_SHARED);
            let flags = memory.field("VmFlags:");
            memory.write(LEN - 1, 7);
            back(Scope::Shared, memory.0);
            assert_eq!((memory.field("VmFlags:"), memory.read(LEN - 1)), (flags, 7));
            memory.huge_bytes() >= 62 * MIB || setting.as_ref().unwrap().contains("[deny]")
        });
    });
}

#[test]
fn a_registrar_that_declares_nothing_must_first_be_seen_to_pin() {
    on_madvise(|| {
        let huge_pages = HugePages::new(Scope::Allowed, false, false);
        for pins in [false, false, true] {
            let memory = Memory::private();
            let witness = huge_pages.prepare(memory.0).unwrap();
            assert_eq!(memory.size("Rss:"), 0);
            pins.then(|| memory.advise(libc::MADV_POPULATE_WRITE));
            huge_pages.registered(witness);
        }
        assert_sometimes(|| {
            let memory = Memory::private();
            huge_pages.prepare(memory.0).is_none() && memory.size("AnonHugePages:") >= 62 * MIB
        });
    });
}
