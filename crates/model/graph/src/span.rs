//! How one axis of a weight is dealt out to the ranks.

/// Even shares are rounded up to this, so that every rank's slice starts on a whole vector.
const GRANULE: usize = 16;

/// A stretch of one axis of a checkpoint's tensor, followed by zeros up to `padded`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub len: usize,
    /// The same on every rank.
    pub padded: usize,
    pub split: Split,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Every rank has all of it.
    Replicated,
    Even,
    /// By query head, each with the same count of values.
    Queries(Heads),
    /// By KV head.
    Keys(Heads),
    /// Rank 0 has it and the others have zeros: the bias of a sum that the ranks add up.
    FirstRank,
}

/// Grouped-query attention: `queries` is a multiple of `kv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub queries: usize,
    pub kv: usize,
}

impl Span {
    pub fn new(len: usize, split: Split) -> Self {
        Self { start: 0, len, padded: len, split }
    }

    pub fn replicated(len: usize) -> Self {
        Self::new(len, Split::Replicated)
    }

    pub fn even(len: usize) -> Self {
        Self::new(len, Split::Even)
    }

    /// One rank's share of a whole axis.
    pub(crate) fn share(self, rank: usize, ranks: usize) -> Self {
        let (start, padded) = match self.split {
            Split::Replicated => return self,
            Split::FirstRank => (if rank == 0 { 0 } else { self.len }, self.len),
            Split::Even => {
                let width = self.len.div_ceil(ranks).next_multiple_of(GRANULE);
                (rank * width, width)
            }
            Split::Queries(heads) => return self.by_heads(heads.queries, heads.shares(rank, ranks).0),
            Split::Keys(heads) => return self.by_heads(heads.kv, heads.shares(rank, ranks).1),
        };
        Self::clipped(start, padded, self.len, self.split)
    }

    /// The most that every rank's start is a multiple of.
    pub(crate) fn unit(self, ranks: usize) -> usize {
        (1..ranks)
            .map(|rank| self.share(rank, ranks))
            .filter(|share| share.len > 0)
            .map(|share| share.start)
            .fold(0, gcd)
    }

    fn by_heads(self, heads: usize, share: Self) -> Self {
        let each = self.len / heads;
        Self { start: share.start * each, len: share.len * each, padded: share.padded * each, split: self.split }
    }

    fn clipped(start: usize, padded: usize, end: usize, split: Split) -> Self {
        let start = start.min(end);
        Self { start, len: padded.min(end - start), padded, split }
    }
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Heads {
    /// Query heads that read each KV head.
    pub fn group(self) -> usize {
        self.queries / self.kv
    }

    /// What each rank computes, padding included.
    pub(crate) fn per_rank(self, ranks: usize) -> Self {
        let (queries, kv) = self.shares(0, ranks);
        Self { queries: queries.padded, kv: kv.padded }
    }

    /// A rank's query heads and KV heads. Ranks take whole groups while there are enough to go round; after that,
    /// several ranks copy one KV head and split its queries.
    fn shares(self, rank: usize, ranks: usize) -> (Span, Span) {
        let (group, sharers) = (self.group(), (ranks / self.kv).max(1));
        let kv_per_rank = self.kv.div_ceil(ranks);
        let kv = Span::clipped(rank / sharers * kv_per_rank, kv_per_rank, self.kv, Split::Keys(self));
        let per_rank = kv_per_rank * group.div_ceil(sharers);
        let first = kv.start * group + rank % sharers * per_rank;
        (Span::clipped(first, per_rank, (kv.start + kv.len) * group, Split::Queries(self)), kv)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_shares_tile_the_axis() {
        for (len, ranks) in [(49152, 7), (300, 3), (5, 4), (1536, 2)] {
            let shares: Vec<Span> = (0..ranks).map(|rank| Span::even(len).share(rank, ranks)).collect();
            let covered: Vec<usize> = shares.iter().flat_map(|share| share.start..share.start + share.len).collect();
            assert_eq!(covered, (0..len).collect::<Vec<_>>());
            assert!(shares.iter().all(|share| share.padded == shares[0].padded));
        }
    }

    #[test]
    fn every_query_head_is_on_one_rank_beside_its_kv_head() {
        for (kv, group, ranks) in (1..9).flat_map(|kv| (1..6).flat_map(move |g| (1..20).map(move |r| (kv, g, r)))) {
            let heads = Heads { queries: kv * group, kv };
            let local = heads.per_rank(ranks);
            let mut seen = Vec::new();
            for rank in 0..ranks {
                let (queries, keys) = heads.shares(rank, ranks);
                assert_eq!((queries.padded, keys.padded), (local.queries, local.kv));
                for query in 0..queries.len {
                    assert!(query / local.group() < keys.len);
                    assert_eq!(keys.start + query / local.group(), (queries.start + query) / group);
                    seen.push(queries.start + query);
                }
            }
            assert_eq!(seen, (0..heads.queries).collect::<Vec<_>>(), "{heads:?} on {ranks} ranks");
        }
    }
}
