//! The masks along a draft, against those of plain decoding.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;
use plimsoll_request::{Grammar, Guide, Mask};
use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::budget::GUIDED_DRAFT_TOKENS;
use crate::text::Spellings;
use crate::{Caps, Limits};

impl Walker<'_> {
    fn masks(&mut self, draft: &[u32]) -> Vec<SimpleVob> {
        self.0.masks(draft, || true, self.1).unwrap()
    }
}

/// Goes through `output`, or else a random one, with drafts that are right, allowed but wrong, or not allowed. Returns
/// how many masks they got.
fn compare(start: &Walker, output: &[u32], seed: u64) -> usize {
    let (mut plain, mut drafted, mut rng) = (start.clone(), start.clone(), Rng::with_seed(seed));
    let (mut position, mut extra) = (0, 0);
    // Punctuation ends strings and lists, which a fair draw would seldom do.
    let pick = |mask: &SimpleVob, rng: &mut Rng| {
        let mark = rng.choice(b"\"\",,]}:1".map(u32::from)).filter(|&mark| mask.is_allowed(mark));
        mark.unwrap_or_else(|| rng.choice(Vec::from_iter(mask.iter())).unwrap())
    };
    while position < output.len() + 40 {
        let (mut ahead, mut draft, mut expected) = (plain.clone(), Vec::new(), vec![plain.mask()]);
        let right = output.get(position..).unwrap_or_default().iter().take(rng.usize(..6));
        for known in right.map(Some).chain([None; 3]).take(rng.usize(..8)) {
            let mask = expected.last().unwrap();
            let stray = (rng.u8(..8) == 0).then(|| [END, CALL, u32::MAX, rng.u32(..256)][rng.usize(..4)]);
            let token = known.copied().or(stray).unwrap_or_else(|| pick(mask, &mut rng));
            draft.push(token);
            if token == END || token == u32::MAX || !mask.is_allowed(token) {
                draft.push(b'a'.into());
                break;
            }
            ahead.read(token).unwrap();
            let Ok(mask) = ahead.0.mask(ahead.1) else { break };
            expected.push(mask);
        }
        assert!(drafted.masks(&draft) == expected, "seed {seed}: {draft:?} at {position}");
        extra += expected.len() - 1;
        // The step takes some of the draft, and then a token of its own.
        let accepted = rng.usize(..expected.len());
        for index in 0..=accepted {
            let Ok(mask) = plain.0.mask(plain.1) else { return extra };
            let taken = draft.get(index).filter(|&&token| index < accepted && mask.is_allowed(token));
            let token = output.get(position).or(taken).copied().unwrap_or_else(|| pick(&mask, &mut rng));
            if token == END {
                return extra;
            }
            plain.read(token).unwrap();
            drafted.read(token).unwrap();
            position += 1;
        }
    }
    extra
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn a_draft_gets_the_masks_of_plain_decoding_and_leaves_no_trace() {
    let record = json!({"type": "object", "required": ["name", "tags", "more"], "properties": {
        "name": {"type": "string"},
        "tags": {"type": "array", "items": {"enum": ["a", "b", "예"]}, "uniqueItems": true, "maxItems": 3},
        "more": {"type": "array", "items": {"type": ["integer", "string", "array"]}}}});
    let vocabulary = vocabulary();
    let shaped = |shape, after| Walker::new(&vocabulary, shape, after).unwrap();
    let budget =
        ThinkingBudget { tokens: 5, opener: "<t>".into(), closer: "</t>".into(), is_open: true, opens_anywhere: true };
    let limited = Recipe { shape: None, budget: Some((budget, bytes("</t>"))), ..recipe(grammar(""), Some("</t>")) };
    let cases = [
        (shaped(schema(record.clone()), None), ""),
        (shaped(schema(record), Some("</think>")), r#"so</think>{"name": "x", "tags": ["b", "a"], "more": [1, ["#),
        (shaped(Shape::Regex(r"([a-f ]+,\d{2}:)+".into()), None), ""),
        (shaped(grammar("start: (<call> x \",\")+\nx: %json {\"type\": \"integer\"}"), None), ""),
        (shaped(grammar("start: (x \"1\")+\nx[suffix=\",\"]: /[a-c]*/"), None), ""),
        (Walker(Follower::compile(limited, &vocabulary).unwrap(), &vocabulary), ""),
    ];
    for (index, (start, output)) in cases.iter().enumerate() {
        let extra: usize = (0..12).map(|seed| compare(start, &bytes(output), seed)).sum();
        assert!(extra > 50, "case {index} got {extra}");
    }
}

#[test]
fn so_does_a_draft_that_leads_into_a_call_in_any_format() {
    let arguments = json!({"cents": 7, "speed": "fast", "to": "a<b"});
    for vocabulary in [true, false].map(calls::marked_vocabulary) {
        for format in calls::formats() {
            let start = calls::walker(&vocabulary, format, None, true);
            let call = format.spell(&[("pay", &arguments)]);
            let output = calls::marked_tokens(&call);
            let extra: usize = (0..3).map(|seed| compare(&start, &output, seed)).sum();
            assert!(extra > 20, "{format:?} got {extra}");
        }
    }
}

/// Both strings are the same lexeme in the same row, and tokens such as `": "` tell them apart.
#[test]
fn a_mask_of_a_rejected_draft_is_not_remembered() {
    let vocabulary = vocabulary();
    let lark = r#"start: "a" S ": \"" | "b" S "!"
        S: /"[a-z]*"/"#;
    let start = Walker::new(&vocabulary, grammar(lark), None).unwrap();
    let mut drafted = start.clone();
    let rejected = drafted.masks(&bytes("a\"x")).pop().unwrap();
    bytes("b\"x").into_iter().for_each(|token| drafted.read(token).unwrap());
    let expected = start.follow("b\"x").unwrap().mask();
    assert!(rejected != expected && drafted.mask() == expected);
}

#[test]
fn masks_end_with_the_time_and_a_parser_that_cannot_go_back_gives_one() {
    let vocabulary = vocabulary();
    let start = |lark| Walker::new(&vocabulary, grammar(lark), None).unwrap();
    for turns in 0..3 {
        let mut left = 0..turns;
        let masks = start("start: /a+/").0.masks(&bytes("aaaa"), || left.next().is_some(), &vocabulary);
        assert_eq!(masks.unwrap().len(), 1 + turns);
    }
    for lark in ["start: x\nx[max_tokens=9]: /a+/", "start: x \"b\"\nx[stop=\"b\"]: /a+/"] {
        assert_eq!(start(lark).masks(&bytes("aa")).len(), 1, "{lark}");
    }
}

/// With a helper whose tokens are ASCII, and which has all the time that it wants for drafts.
fn remote(shape: Shape, fence_time: Duration) -> (Grammars, Arc<dyn Grammar>) {
    let vocab = serde_json::Map::from_iter((0..128u8).map(|byte| (char::from(byte).into(), byte.into())));
    let tokenizer = json!({"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "vocab": vocab, "merges": []}});
    let spellings = Spellings::of(&tokenizer.to_string().parse().unwrap());
    let limits = Limits { caps: Caps { fence_time, ..Caps::DEFAULT }, ..Limits::SMALL };
    let mut grammars = Grammars::start(&[(&spellings, &[])], &[limits]).unwrap().remove(0);
    grammars.least_draft_time = Duration::from_secs(600);
    let compiling = grammars.compile(GrammarSource::new("grammar", &recipe(shape, None)), 0);
    let grammar = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(compiling).unwrap();
    (grammars, grammar)
}

fn advance(guide: &mut dyn Guide, tokens: &str, draft: &str) -> Vec<Mask> {
    let (sender, reply) = mpsc::channel();
    guide.advance(&bytes(tokens), &bytes(draft), Box::new(move |masks| sender.send(masks).unwrap()));
    reply.recv().unwrap().unwrap()
}

/// The mask after each byte.
fn plain_masks(grammar: &dyn Grammar, output: &str) -> Vec<Mask> {
    let mut guide = grammar.guide(0);
    (0..output.len()).flat_map(|index| advance(&mut *guide, &output[index..=index], "")).collect()
}

#[test]
fn the_helper_answers_a_draft_and_its_death_only_ends_the_drafts() {
    let (grammars, grammar) = remote(schema(json!({"type": "array"})), Duration::from_secs(600));
    let plain = plain_masks(&*grammar, r#"[12, "abc", [true], null]"#);
    let guide = &mut *grammar.guide(0);
    assert_eq!(advance(guide, "[", "12,}1"), plain[..4]);
    assert_eq!(advance(guide, "1", ", [[").len(), 5);
    assert_eq!(advance(guide, "2, ", r#""abc", [true]"#), plain[4..][..=GUIDED_DRAFT_TOKENS]);

    let helper = Pid::from_raw(grammars.fence.footprint().process_id.unwrap() as i32).unwrap();
    kill_process(helper, Signal::KILL).unwrap();
    assert_eq!(advance(guide, "\"ab", "c\""), plain[7..8]);
    assert_eq!(advance(guide, "c\"", ", "), plain[9..10]);
    assert_eq!(grammars.fence.endings(), 1);
}

#[test]
fn a_draft_that_runs_out_of_time_fails_no_request() {
    let lark = "start: \"a\"+ (\"b\" \"c\" \"d\" p::0x0)?\np::_: \"z\"\n  | p::incr([0:40]) \"a\"\n";
    let (grammars, grammar) = remote(super::grammar(lark), Duration::from_secs(1));
    let plain = plain_masks(&*grammar, "aaa");
    assert_eq!(grammars.fence.endings(), 0);
    for mut guide in [grammar.guide(0), grammar.guide(0)] {
        assert_eq!(advance(&mut *guide, "a", "bcd"), plain[..1]);
        assert_eq!(advance(&mut *guide, "aa", "bcd"), plain[2..]);
    }
    assert_eq!(grammars.fence.endings(), 1, "the second choice has not tried the same");
}
