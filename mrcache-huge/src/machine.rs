//! What the machine's settings allow, and how many huge pages it has at hand.
//!
//! `MADV_COLLAPSE` obeys a mapping's `MADV_NOHUGEPAGE` but none of these settings, and it compacts
//! memory for as long as that takes. So both are looked at here.

use monitor_range::page_size;
use mrcache_process::{for_each_line, read_file};
use std::ffi::CStr;
use std::fmt;
use std::io::Write;
use std::ops::ControlFlow;

/// So many free huge pages are left alone. The kernel's last ones are its reserves.
const SPARE: usize = 16;

/// A setting of transparent huge pages, for one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// The kernel uses them by itself.
    Always,
    /// It uses them where it is asked to.
    Advised,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Machine {
    /// The size of a huge page.
    pub(crate) huge: usize,
    pub(crate) private: Mode,
    pub(crate) shared: Mode,
}

impl Machine {
    /// One without transparent huge pages. Its blocks only share out the page faults.
    pub(crate) const WITHOUT: Self =
        Self { huge: 2 << 20, private: Mode::Never, shared: Mode::Never };

    /// Reads the settings afresh, because they may change at any time.
    pub(crate) fn read() -> Self {
        Self::read_from("/sys/kernel/mm/transparent_hugepage").unwrap_or(Self::WITHOUT)
    }

    fn read_from(folder: &str) -> Option<Self> {
        let huge: usize =
            look(format_args!("{folder}/hpage_pmd_size"), |it| it.trim().parse().ok())?;
        // Since Linux 6.8 each size has settings of its own, which may inherit the general ones.
        let mode = |name: &str| {
            look(format_args!("{folder}/hugepages-{}kB/{name}", huge >> 10), chosen)
                .or_else(|| look(format_args!("{folder}/{name}"), chosen))
                .unwrap_or(Mode::Never)
        };
        let machine = Self { huge, private: mode("enabled"), shared: mode("shmem_enabled") };
        (huge > page_size() && huge.is_power_of_two()).then_some(machine)
    }

    /// The bytes of huge pages that `node` can give without compacting.
    ///
    /// That is its free memory less the smaller blocks. Counting the large ones would miss memory
    /// that the kernel has yet to take into its lists, as in a confidential virtual machine.
    pub(crate) fn free_bytes(self, node: usize) -> usize {
        let free = free_in(format_args!("/sys/devices/system/node/node{node}/meminfo"))
            .or_else(|| free_in(format_args!("/proc/meminfo")));
        let small = self.small_blocks(c"/proc/buddyinfo", node);
        let large = free.zip(small).map_or(0, |(free, small)| free.saturating_sub(small));
        (large / self.huge).saturating_sub(SPARE) * self.huge
    }

    /// The bytes in the node's free blocks that are smaller than a huge page. Each line of the file
    /// is a zone: `Node 0, zone Normal`, and then a count for each order.
    fn small_blocks(self, buddyinfo: &CStr, node: usize) -> Option<usize> {
        let (orders, mut pages) = ((self.huge / page_size()).ilog2(), 0);
        let add_zone = |line: &str| {
            let mut words = line.split([' ', ',']).filter(|word| !word.is_empty());
            if words.nth(1).and_then(|word| word.parse().ok()) == Some(node) {
                let counts = words.skip(2).map(|word| word.parse::<usize>().unwrap_or(0));
                pages += counts.zip(0..orders).map(|(count, order)| count << order).sum::<usize>();
            }
            ControlFlow::Continue(())
        };
        for_each_line::<256>(buddyinfo, add_zone).ok()?;
        Some(pages * page_size())
    }
}

/// Lets `parse` see the start of a file.
fn look<T>(path: fmt::Arguments<'_>, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let (mut name, mut text) = ([0; 256], [0; 128]);
    (&mut name[..]).write_fmt(path).ok()?;
    parse(read_file(CStr::from_bytes_until_nul(&name).ok()?, &mut text).ok()?)
}

/// The word in brackets, unless it is `inherit`.
fn chosen(words: &str) -> Option<Mode> {
    match words.split_once('[')?.1.split_once(']')?.0 {
        "inherit" => None,
        "always" | "within_size" | "force" => Some(Mode::Always),
        "madvise" | "advise" => Some(Mode::Advised),
        _ => Some(Mode::Never),
    }
}

fn free_in(meminfo: fmt::Arguments<'_>) -> Option<usize> {
    let kib = |text: &str| text.split_once("MemFree:")?.1.split_once("kB")?.0.trim().parse().ok();
    look(meminfo, kib).map(|kib: usize| kib << 10)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CString;
    use std::fs;

    #[test]
    fn the_setting_of_the_size_overrides_the_general_one() {
        let folder = testkit::scratch_dir("huge-settings");
        fs::remove_dir_all(&folder).unwrap(); // An earlier run has left its settings.
        let read = |file: &str, text: &str| {
            fs::create_dir_all(folder.join("hugepages-2048kB")).unwrap();
            fs::write(folder.join(file), text).unwrap();
            Machine::read_from(folder.to_str().unwrap()).map(|it| (it.private, it.shared))
        };
        use Mode::*;
        assert_eq!(read("hpage_pmd_size", "2097152\n"), Some((Never, Never)));
        assert_eq!(read("enabled", "always [madvise] never\n"), Some((Advised, Never)));
        assert_eq!(read("shmem_enabled", "always [advise] never\n"), Some((Advised, Advised)));
        assert_eq!(read("shmem_enabled", "never [deny] force\n"), Some((Advised, Never)));
        let own = "hugepages-2048kB/enabled";
        assert_eq!(read(own, "always [inherit] madvise never\n"), Some((Advised, Never)));
        assert_eq!(read(own, "always inherit madvise [never]\n"), Some((Never, Never)));
        assert_eq!(read(own, "[always] inherit madvise never\n"), Some((Always, Never)));
        assert_eq!(read("hpage_pmd_size", "0\n"), None);
    }

    #[test]
    fn small_blocks_are_counted_in_each_zone_of_one_node() {
        let path = testkit::scratch_dir("huge-buddies").join("buddyinfo");
        let zones = "Node 0, zone    DMA32      3      1      0      9 \n\
                     Node 0, zone   Normal    100      0      2      9 \n\
                     Node 1, zone   Normal      7      0      0      9 \n";
        fs::write(&path, zones).unwrap();
        let path = CString::new(path.to_str().unwrap()).unwrap();
        let machine = Machine { huge: 8 * page_size(), private: Mode::Never, shared: Mode::Never };
        assert_eq!(machine.small_blocks(&path, 0), Some(113 * page_size()));
        assert_eq!(machine.small_blocks(&path, 1), Some(7 * page_size()));
    }
}
