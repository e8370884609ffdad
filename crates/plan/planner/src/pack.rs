//! Gives buffers offsets, so that no two that are alive together overlap.

use std::cmp::Reverse;

use crate::Region;

/// Memory that is in use from one node to another, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveBuffer {
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
    /// Whether it is the first node's scratch, and not its output.
    pub scratch: bool,
}

/// Largest first, each at the lowest offset that is free throughout its life.
pub(crate) fn pack(buffers: &[LiveBuffer]) -> Vec<Region> {
    let mut order: Vec<usize> = (0..buffers.len()).filter(|&id| buffers[id].bytes > 0).collect();
    order.sort_by_key(|&id| Reverse(buffers[id].bytes));
    let mut regions = vec![Region::default(); buffers.len()];
    let mut taken_at: Vec<Vec<Region>> = vec![Vec::new(); node_count(buffers)];
    for id in order {
        let LiveBuffer { bytes, first, last, .. } = buffers[id];
        let mut taken = taken_at[first..=last].concat();
        taken.sort_unstable_by_key(|region| region.offset);
        let mut offset = 0;
        for region in taken {
            if offset + bytes <= region.offset {
                break;
            }
            offset = offset.max(region.end());
        }
        regions[id] = Region { offset, bytes };
        taken_at[first..=last].iter_mut().for_each(|taken| taken.push(regions[id]));
    }
    regions
}

/// The most bytes that are alive at any node, and the first such node.
pub(crate) fn peak(buffers: &[LiveBuffer]) -> (u64, usize) {
    let mut alive = vec![0; node_count(buffers)];
    for buffer in buffers {
        alive[buffer.first..=buffer.last].iter_mut().for_each(|bytes| *bytes += buffer.bytes);
    }
    alive.into_iter().zip(0..).min_by_key(|&(bytes, _)| Reverse(bytes)).unwrap_or((0, 0))
}

fn node_count(buffers: &[LiveBuffer]) -> usize {
    buffers.iter().map(|buffer| buffer.last + 1).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_that_are_alive_together_never_overlap() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let random = |_| {
                let first = rng.usize(0..30);
                LiveBuffer { bytes: 64 * rng.u64(0..20), first, last: first + rng.usize(0..8), scratch: false }
            };
            let buffers: Vec<LiveBuffer> = (0..40).map(random).collect();
            let regions = pack(&buffers);
            for (i, j) in (0..40).flat_map(|i| (0..i).map(move |j| (i, j))) {
                let together = buffers[i].first <= buffers[j].last && buffers[j].first <= buffers[i].last;
                let overlap = regions[i].offset < regions[j].end() && regions[j].offset < regions[i].end();
                assert!(!(together && overlap), "seed {seed}: buffers {i} and {j}");
            }
            assert!(regions.iter().map(|region| region.end()).max() >= Some(peak(&buffers).0), "seed {seed}");
        }
    }

    #[test]
    fn a_chain_needs_only_its_largest_pair() {
        let chain: Vec<LiveBuffer> = [64, 256, 128, 64]
            .iter()
            .enumerate()
            .map(|(first, &bytes)| LiveBuffer { bytes, first, last: first + 1, scratch: false })
            .collect();
        assert_eq!(peak(&chain), (384, 2));
        assert_eq!(pack(&chain).iter().map(|region| region.end()).max(), Some(384));
    }
}
