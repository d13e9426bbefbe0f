//! The arena's address range, and how much memory the machine can really give it.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::LABEL;
use crate::transport::threads::largest_world;
use crate::{Address, Bytes, Error, Result};

/// The smallest range that is worth having.
const SMALLEST: usize = 16 << 20;

/// How far an arena grows between two looks at the memory that is left.
const LOOK_EVERY: usize = 64 << 20;

/// One anonymous mapping, whose pages cost nothing until they are first written.
pub(super) struct Reservation {
    mapping: MmapRaw,
    /// The arena's size at the last look.
    granted: Mutex<usize>,
}

impl Reservation {
    /// Reserves all available memory, or less under `ulimit -v` or strict overcommit.
    pub fn new() -> Result<Self> {
        let map = |bytes| MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        let wanted = available().min(share_of_address_space()).max(SMALLEST);
        let mapping = map(wanted).or_else(|_| {
            let shrink = |&bytes: &usize| Some(bytes / 4 * 3).filter(|&less| less >= SMALLEST);
            let mut sizes = std::iter::successors(Some(wanted), shrink);
            // One size below the largest that fits, which leaves room for the heap and the stacks.
            sizes.find(|&bytes| map(bytes).is_ok());
            map(sizes.next().unwrap_or(SMALLEST))
        });
        let failed = |error| {
            Error::Backend(format!("cannot reserve {} of memory: {error}", Bytes(SMALLEST)))
        };
        let mapping = MmapRaw::from(mapping.map_err(failed)?);
        #[cfg(target_os = "linux")]
        {
            // The start keeps small pages, so that a small arena stays small. A refusal only costs speed.
            const SMALL_PAGES: usize = 4 << 20;
            let _ = mapping.advise_range(
                memmap2::Advice::HugePage,
                SMALL_PAGES,
                mapping.len() - SMALL_PAGES,
            );
        }
        Ok(Self { mapping, granted: Mutex::default() })
    }

    pub fn capacity(&self) -> usize {
        self.mapping.len()
    }

    /// The range's start, if the machine still has room for `bytes` of it. Other arenas and other
    /// processes may have taken what was available at the start.
    pub fn grow(&self, bytes: usize) -> Result<Address> {
        let mut granted = self.granted.lock();
        if bytes > granted.saturating_add(LOOK_EVERY) {
            let room = granted.saturating_add(available());
            if bytes > room {
                return Err(Error::out_of_memory(LABEL, bytes, room));
            }
            *granted = bytes;
        }
        Ok(self.mapping.as_mut_ptr() as Address)
    }
}

/// What one arena may reserve under `ulimit -v` or `ulimit -d`. The ranks of the process get equal
/// shares, and leave a third for the heap, the stacks and mapped files.
///
/// It is computed and not tried out, since a trial would for a moment leave other threads nothing.
fn share_of_address_space() -> usize {
    static FIRST_ROOM: OnceLock<u64> = OnceLock::new();
    let read = |name| fs::read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let Some(room) = address_space_room(&read("limits"), &read("status")) else {
        return usize::MAX;
    };
    let share = room.min(FIRST_ROOM.get_or_init(|| room) / largest_world() as u64) / 3 * 2;
    usize::try_from(share).unwrap_or(usize::MAX)
}

/// What is left below the limits on mappings, if there are any, by Linux's files of these names.
fn address_space_room(limits: &str, status: &str) -> Option<u64> {
    let room = |(name, usage)| {
        let values = limits.lines().find_map(|line| line.strip_prefix(name))?;
        let limit: u64 = values.split_whitespace().next()?.parse().ok()?;
        Some(limit.saturating_sub(field(status, usage)?.saturating_mul(1024)))
    };
    [("Max address space", "VmSize:"), ("Max data size", "VmData:")]
        .into_iter()
        .filter_map(room)
        .min()
}

/// Bytes that this process can take without swapping or being killed.
pub fn available() -> usize {
    let read = |path: &Path| fs::read_to_string(path).ok();
    let machine = read(Path::new("/proc/meminfo"))
        .and_then(|text| field(&text, "MemAvailable:"))
        .map_or_else(installed, |kibibytes| kibibytes.saturating_mul(1024));
    let bytes = machine.min(cgroup_room(&read).unwrap_or(u64::MAX));
    bytes.min(isize::MAX as u64) as usize
}

#[cfg(unix)]
fn installed() -> u64 {
    // SAFETY: `sysconf` only reads a setting.
    let ask = |name| unsafe { libc::sysconf(name) };
    let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(ask);
    u64::try_from(pages).unwrap_or(u64::MAX).saturating_mul(size as u64)
}

/// Unknown, so the largest mapping that the system grants sets the capacity.
#[cfg(not(unix))]
fn installed() -> u64 {
    u64::MAX
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// Where a version of Linux's control groups keeps its memory figures.
struct Hierarchy {
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Fields of `memory.stat` that count cached files, which the kernel gives up under pressure.
    cache: [&'static str; 2],
}

const VERSION_1: Hierarchy = Hierarchy {
    root: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};

const VERSION_2: Hierarchy = Hierarchy {
    root: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

type Read<'a> = &'a dyn Fn(&Path) -> Option<String>;

impl Hierarchy {
    /// What is left below the limit of `group`, if it has one.
    fn room(&self, group: &Path, read: Read<'_>) -> Option<u64> {
        let folder = Path::new(self.root).join(group);
        let number = |name| read(&folder.join(name))?.trim().parse::<u64>().ok();
        let limit = number(self.limit)?;
        let statistics = read(&folder.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|name| field(&statistics, name)).sum();
        Some(limit.saturating_sub(number(self.usage).unwrap_or(0).saturating_sub(cache)))
    }
}

/// The least room in this process's control group and those above it.
fn cgroup_room(read: Read<'_>) -> Option<u64> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy = match controllers {
            "" => VERSION_2,
            _ if controllers.split(',').any(|name| name == "memory") => VERSION_1,
            _ => return None,
        };
        Path::new(group).ancestors().filter_map(|group| hierarchy.room(group, read)).min()
    });
    rooms.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(files: &[(&str, &str)]) -> Option<u64> {
        let find = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path);
        cgroup_room(&|path| find(path).map(|(_, text)| text.to_string()))
    }

    #[test]
    fn a_parent_group_limits_its_child_and_cached_files_count_as_free() {
        let files = [
            ("/proc/self/cgroup", "0::/job/step\n"),
            ("/sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("/sys/fs/cgroup/job/memory.max", "1000\n"),
            ("/sys/fs/cgroup/job/memory.current", "700\n"),
            ("/sys/fs/cgroup/job/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(room(&files), Some(600));
        assert_eq!(room(&files[..2]), None);
    }

    #[test]
    fn a_container_finds_its_first_version_limit_at_the_root() {
        let files = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n"),
        ];
        assert_eq!(room(&files), Some(400));
    }
}
