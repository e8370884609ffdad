//! The indexer of sparse attention, which chooses the earlier tokens that each token attends to.

/// Takes each head's query, one key, each head's weight from a precise projection, and the angles by which the first
/// values of queries and keys rotate. It keeps the keys in the cache, in 16 bits. A token scores itself and each earlier
/// one as the sum over the heads of `weight · relu(query · key)`.
///
/// It gives the positions of the `chosen` best, in order, taking the earlier among equals. A token that has fewer to choose
/// from gives them all, and then zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    pub chosen: usize,
    /// Whether neighbours rotate together, in place of halves.
    pub interleaved: bool,
}

impl Indexer {
    /// Of one token's key in the cache.
    pub fn key_bytes(self) -> usize {
        self.head_dim * size_of::<u16>()
    }

    pub(crate) fn output_width(self, inputs: &[usize]) -> Option<usize> {
        let &[queries, key, weights, angles] = inputs else { return None };
        let fits = [queries, key, weights] == [self.heads * self.head_dim, self.head_dim, self.heads];
        (fits && angles <= self.head_dim).then_some(self.chosen)
    }
}
