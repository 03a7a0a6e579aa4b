//! How much the process may pin, and map.

use super::kernel::read_file;
use super::lines::for_each_line;
use std::ffi::CStr;
use std::io::Write;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

/// The room for a control group's path, which is on the stack. Kubernetes' take about 250 bytes.
const LONGEST_PATH: usize = 768;

/// How many mappings the process may have: `vm.max_map_count`, or else the kernel's default.
pub fn mapping_limit() -> usize {
    let mut buffer = [0; 32];
    let text = read_file(c"/proc/sys/vm/max_map_count", &mut buffer);
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(65530)
}

/// The process's `RLIMIT_MEMLOCK` in bytes, or `None` if it is unlimited or the process is exempt.
pub fn lock_limit() -> Option<usize> {
    let mut limit = MaybeUninit::<libc::rlimit>::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    let bytes = unsafe {
        (libc::getrlimit(libc::RLIMIT_MEMLOCK, limit.as_mut_ptr()) == 0)
            .then(|| limit.assume_init())
    }?
    .rlim_cur;
    (bytes != libc::RLIM_INFINITY && !is_exempt()).then_some(bytes as usize)
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the initial user namespace.
fn is_exempt() -> bool {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 14;
    const INITIAL_NAMESPACE_INODE: u64 = 0xEFFF_FFFD;
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    let mut namespace = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the arrays have the layout of version 3, and `stat` fills its structure on success.
    unsafe {
        libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) == 0
            && sets[0] >> CAP_IPC_LOCK & 1 != 0
            && (libc::stat(c"/proc/self/ns/user".as_ptr(), namespace.as_mut_ptr()) != 0
                || namespace.assume_init().st_ino == INITIAL_NAMESPACE_INODE)
    }
}

/// The bound that the caches without a `max_bytes` share, and how many times a byte counts against
/// it in a cache whose registrations the kernel `charges` that often to the lock limit.
#[inline(never)] // Its buffers stay out of its callers' frames.
pub fn shared_limit(charges: usize) -> (usize, usize) {
    // SAFETY: no preconditions.
    let pages =
        usize::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).unwrap_or(usize::MAX);
    let mut in_group = usize::MAX;
    _ = for_each_line::<LONGEST_PATH>(c"/proc/self/cgroup", |line| {
        in_group = in_group.min(group_limit("/sys/fs/cgroup", line).unwrap_or(usize::MAX));
        ControlFlow::Continue(())
    });
    let memory = pages.saturating_mul(monitor_range::page_size()).min(in_group);
    match lock_limit().map(|limit| limit / 2) {
        Some(half) if half / charges < memory / 4 => (half, charges),
        _ => (memory / 4, 1),
    }
}

/// The lowest memory limit of the listed control groups and their ancestors, in either version.
fn group_limit(mount: &str, groups: &str) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (base, file) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &str| {
            let mut path = [0; LONGEST_PATH];
            write!(&mut path[..], "{mount}/{base}{group}/{file}").ok()?;
            let path = CStr::from_bytes_until_nul(&path).ok()?;
            read_file(path, &mut [0; 32]).ok()?.trim().parse().ok()
        };
        let ancestors = group.match_indices('/').map(|(end, _)| &group[..end]);
        ancestors.chain([group]).filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn the_lowest_limit_of_any_ancestor_binds() {
        let mount = testkit::scratch_dir("cgroup-limits");
        for (file, text) in [
            ("job/memory.max", "5000\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/old/memory.limit_in_bytes", "3000\n"),
        ] {
            fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
            fs::write(mount.join(file), text).unwrap();
        }
        let mount = mount.to_str().unwrap();
        assert_eq!(group_limit(mount, "0::/job/step\n"), Some(5000));
        assert_eq!(group_limit(mount, "4:cpu,memory:/old\n3:pids:/job\n0::/job\n"), Some(3000));
        assert_eq!(group_limit(mount, "0::/\nnonsense\n"), None);
    }
}
