//! Small models with drafters, whose vocabularies are smaller than their own.

use plimsoll_graph::{Attention, Elementwise, Graph, Heads, Linear, Op, ProgramKind, Span, Split, TensorId};

use crate::sketch::Sketch;

const VOCAB: usize = 90;
const DRAFTER_VOCAB: usize = 41;
const HIDDEN: usize = 40;

/// Its drafter reads its last hidden states beside its embeddings, and attends.
pub fn with_feature_drafter(draft_tokens: usize) -> Graph {
    let (mut sketch, features) = hybrid(VOCAB, HIDDEN);
    let Op::Embed { table } = sketch.graph.nodes[0].op else { unreachable!("a sketch starts with its embedding") };
    sketch.graph = sketch.clone().head(features);
    let features = sketch.graph.begin_drafter(DRAFTER_VOCAB, |_| features);
    let embedded = sketch.push(Op::Embed { table }, &[]);
    let both = [embedded, features].map(|x| sketch.norm(x));
    let joined = sketch.push(Op::Join, &both);
    let x = sketch.linear(joined, HIDDEN, false);
    let x = attend(&mut sketch, x, None);
    let table = sketch.matrix(&[Span::even(DRAFTER_VOCAB)], Span::replicated(HIDDEN));
    sketch.graph.begin(ProgramKind::DrafterHead);
    sketch.push(Op::Logits(Linear::new(table, None)), &[x]);
    sketch.graph.with_drafts(draft_tokens)
}

/// Its drafter is a narrower model, with states of its own.
pub fn with_draft_model(draft_tokens: usize) -> Graph {
    let [mut model, drafter] = [hybrid(VOCAB, HIDDEN), hybrid(DRAFTER_VOCAB, 24)].map(|(sketch, x)| sketch.head(x));
    model.add_draft_model(drafter);
    model.with_drafts(draft_tokens)
}

/// For [`crate::reference`], which then gives the logits of the drafter when it follows the model row by row.
pub fn as_model(mut graph: Graph) -> Graph {
    graph.programs.retain(|program| program.kind != ProgramKind::Head);
    graph.programs.last_mut().expect("the drafter's head comes last").kind = ProgramKind::Head;
    graph
}

/// A delta rule, and attention in a window.
fn hybrid(vocab: usize, hidden: usize) -> (Sketch, TensorId) {
    let ((mut sketch, x), heads) = (Sketch::new(vocab, hidden), Heads { queries: 2, kv: 2 });
    let x = sketch.norm(x);
    let mixed = sketch.delta(x, heads, [16, 24]);
    let mixed = sketch.project(mixed, &[Span::replicated(hidden)], Span::new(2 * 24, Split::Queries(heads)), false);
    let x = sketch.push(Elementwise::Add, &[x, mixed]);
    let x = attend(&mut sketch, x, Some(20));
    (sketch, x)
}

fn attend(sketch: &mut Sketch, x: TensorId, window: Option<usize>) -> TensorId {
    let attention = Attention { window, ..Attention::new(Heads { queries: 4, kv: 2 }, 16) };
    let attended = sketch.attention(x, attention, false);
    sketch.push(Elementwise::Add, &[x, attended])
}
