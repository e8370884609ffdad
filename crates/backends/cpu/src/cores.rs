//! Which cores each rank of a process runs on.

#![allow(unsafe_code)]

use std::fs;

/// A set of cores for each rank: whole NUMA nodes, or equal parts of one, where the counts allow. A set is empty, and
/// its rank runs anywhere, where there is only one rank or there are too few cores.
pub fn deal_cores(ranks: usize) -> Vec<Vec<usize>> {
    let mut cores = allowed_cores();
    cores.sort_by_cached_key(|&core| place(core));
    deal(&cores, ranks)
}

fn deal(cores: &[usize], ranks: usize) -> Vec<Vec<usize>> {
    if ranks == 1 || cores.len() < ranks {
        return vec![Vec::new(); ranks];
    }
    (0..ranks).map(|rank| cores[cores.len() * rank / ranks..cores.len() * (rank + 1) / ranks].to_vec()).collect()
}

/// A core's NUMA node, and the first of the hardware threads that share its execution units.
fn place(core: usize) -> (Option<usize>, Option<usize>) {
    let folder = format!("/sys/devices/system/cpu/cpu{core}");
    let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let node = entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    let siblings = fs::read_to_string(format!("{folder}/topology/thread_siblings_list")).unwrap_or_default();
    (node, siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok()))
}

#[cfg(target_os = "linux")]
fn allowed_cores() -> Vec<usize> {
    // SAFETY: all zeros is an empty set, the kernel is told its size, and the indices stay inside it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &set)).collect()
    }
}

/// Keeps the calling thread, and so the pages that it touches first, on these cores. A refusal costs only speed.
#[cfg(target_os = "linux")]
pub(crate) fn confine_thread(cores: &[usize]) {
    if cores.is_empty() {
        return;
    }
    // SAFETY: as in `allowed_cores`, which is where the indices come from.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cores() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn confine_thread(_: &[usize]) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_neighbouring_cores_of_their_own_while_there_are_enough() {
        assert_eq!(deal(&[0, 4, 1, 5, 2, 6, 3, 7], 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(deal(&[0, 1, 2], 2), [vec![0], vec![1, 2]]);
        assert_eq!(deal(&[0, 1], 3), [[0usize; 0]; 3]);
        assert_eq!(deal(&[0, 1], 1), [[0usize; 0]; 1]);
    }
}
