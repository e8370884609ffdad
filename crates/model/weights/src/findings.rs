//! Looks for what other engines take from a checkpoint's tensors, whatever its config says.

use std::borrow::Cow;

use plimsoll_families::{Findings, Model, Quantization, TiedHead};
use plimsoll_graph::WeightType;
use plimsoll_hub::{Error, Weights};

use crate::layout::{has, has_codes};
use crate::pieces::{PIECE_BYTES, any_piece, tensor_bytes};

/// `model` has the checkpoint's names and the plan's types, and was built with no findings.
pub fn findings(weights: &Weights, model: &Model) -> Result<Findings, Error> {
    let mut findings = Findings::default();
    if let Some(tied) = &model.tied_head {
        findings.own_head = has_own_head(weights, tied)?;
    }
    if let Some(quantization) = &model.quantization {
        findings.zero_points = has_zero_points(weights, quantization)?;
    }
    let packed = model.graph.drafter_weights().iter().filter(|weight| matches!(weight.stored, WeightType::Packed(_)));
    findings.plain_drafting_layers =
        packed.flat_map(|weight| weight.tensors()).any(|(name, _)| !has_codes(weights, &name));
    findings.own_embedding = model.optional_embedding.is_some_and(|name| has(weights, name));
    findings.lacks_head = model.optional_head.is_some_and(|name| !has(weights, name));
    let is_unfit =
        |(name, shape): (Cow<str>, &[usize])| !has_codes(weights, &name) && weights.shape(&name) != Some(shape);
    findings.lacks_tower = model.graph.tower_weights().iter().flat_map(|weight| weight.tensors()).any(is_unfit);
    let mut packable = model.packable_tower_tensors().peekable();
    findings.packed_tower = packable.peek().is_some() && packable.all(|name| has_codes(weights, name));
    findings.transposed_experts = model.tensors().any(|(name, shape)| {
        matches!(*shape, [experts, rows, columns] if rows != columns && weights.shape(&name) == Some(&[experts, columns, rows]))
    });
    Ok(findings)
}

/// Many checkpoints store a copy of the tied tensor, so only the values can tell.
fn has_own_head(weights: &Weights, TiedHead { embedding, head }: &TiedHead) -> Result<bool, Error> {
    let kind = |tensor| (weights.shape(tensor), weights.type_name(tensor));
    if weights.shape(head).is_none() || kind(head) != kind(embedding) {
        return Ok(weights.shape(head).is_some() || has_codes(weights, head));
    }
    let (bytes, mut embedded) = (tensor_bytes(weights, head)?, vec![0; PIECE_BYTES]);
    any_piece(weights, head, |start, piece| {
        let embedded = &mut embedded[..piece.len()];
        weights.read_bytes(embedding, bytes, 0..1, start..start + piece.len(), embedded)?;
        Ok(piece != embedded)
    })
}

/// A symmetric matrix's zero points are all alike, though tools differ in the value that they write.
fn has_zero_points(weights: &Weights, quantization: &Quantization) -> Result<bool, Error> {
    for tensor in weights.names() {
        let Some(module) = tensor.strip_suffix(".qzeros").or(tensor.strip_suffix(".weight_zero_point")) else {
            continue;
        };
        if quantization.scheme_if_quantised(module).is_none_or(|scheme| scheme.zeros || scheme.float) {
            continue;
        }
        let mut first = None;
        let varies = |_, piece: &[u8]| {
            let first = *first.get_or_insert(piece[0]);
            Ok(piece.iter().any(|&byte| byte != first))
        };
        if any_piece(weights, tensor, varies)? {
            return Ok(true);
        }
    }
    Ok(false)
}
