//! The model's id for each token of a drafter that has only some of them.

use plimsoll_families::TokenOffsets;
use plimsoll_hub::{Error, Weights};

/// Every id is below `vocab`.
pub fn token_map(
    weights: &Weights,
    TokenOffsets { tensor, tokens }: TokenOffsets,
    vocab: usize,
) -> Result<Vec<u32>, Error> {
    let element_bytes = weights.check_stored(tensor, &["I64", "I32"], &[tokens])?;
    let mut bytes = vec![0; tokens * element_bytes];
    weights.read_bytes(tensor, bytes.len(), 0..1, 0..bytes.len(), &mut bytes)?;
    let id = |(own, bytes): (i64, &[u8])| {
        let offset = match element_bytes {
            8 => bytemuck::pod_read_unaligned::<i64>(bytes),
            _ => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
        };
        let id = u32::try_from(offset.saturating_add(own)).ok().filter(|&id| (id as usize) < vocab);
        id.ok_or_else(|| {
            weights.damaged(tensor, &format!("an offset that takes token {own} outside the model's {vocab}"))
        })
    };
    (0..).zip(bytes.chunks(element_bytes)).map(id).collect()
}
