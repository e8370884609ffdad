//! What a request should get, worked out from its tokens alone.

use plimsoll_request::{Event, Request};
use plimsoll_scheduler::GroupKind;

use crate::fake::picture::seen;
use crate::fake::{Drawer, digest, horizon, logprobs};

/// All events after `Started`: the prompt's, and then each choice's in turn.
pub fn expected(groups: &[GroupKind], request: &Request) -> Vec<Event> {
    let (prompt, seen) = (&request.prompt, &seen(request));
    let scores = request.prompt_logprobs.into_iter().flat_map(|top| {
        (1..prompt.len()).map(move |end| Event::Prompt(logprobs(context(groups, &seen[..end]), prompt[end], top)))
    });
    let choices = match request.beams {
        Some(beams) if request.max_tokens > 0 => search(groups, request, beams.length_penalty),
        _ => (0..request.choices).map(|choice| sample(groups, request, choice)).collect(),
    };
    let mut events: Vec<Event> = scores.collect();
    for (choice, tokens) in (0..).zip(choices) {
        events.extend((prompt.len()..tokens.len()).map(|end| {
            let logprobs = request.logprobs.map(|top| logprobs(context(groups, &tokens[..end]), tokens[end], top));
            Event::Token { choice, token: tokens[end], logprobs }
        }));
        events.push(Event::Finished { choice });
    }
    events
}

fn context(groups: &[GroupKind], tokens: &[u32]) -> u64 {
    let seen = |&kind: &GroupKind| digest(tokens[horizon(kind, tokens.len() - 1)..].iter().map(|&token| token.into()));
    digest(groups.iter().map(seen))
}

fn sample(groups: &[GroupKind], request: &Request, choice: u32) -> Vec<u32> {
    let mut tokens = seen(request);
    let mut drawer = Drawer::new(&request.sampling, choice, &*request.prompt);
    for drawn in 0..request.max_tokens {
        let token = drawer.draw(context(groups, &tokens), tokens.len() as u32);
        drawer.record(token);
        tokens.push(token);
        if drawn >= request.sampling.min_tokens && request.sampling.stop_tokens.contains(&token) {
            break;
        }
    }
    tokens
}

fn search(groups: &[GroupKind], request: &Request, length_penalty: f32) -> Vec<Vec<u32>> {
    let (mut live, mut ended) = (vec![(0.0f64, seen(request), false)], Vec::new());
    for _ in 0..request.max_tokens {
        for (logprob, tokens, _) in std::mem::take(&mut live) {
            for candidate in logprobs(context(groups, &tokens), 0, 2 * request.choices).top {
                let stops = request.sampling.stop_tokens.contains(&candidate.token);
                let list = if stops { &mut ended } else { &mut live };
                list.push((logprob + f64::from(candidate.logprob), [&tokens[..], &[candidate.token]].concat(), stops));
            }
        }
        live.sort_by(|a, b| b.0.total_cmp(&a.0));
        live.truncate(request.choices as usize);
    }
    ended.extend(live);
    let score = |(logprob, tokens, stops): &(f64, Vec<u32>, bool)| {
        let length = tokens.len() - request.prompt.len() - usize::from(*stops);
        logprob / (length.max(1) as f64).powf(length_penalty.into())
    };
    ended.sort_by(|a, b| score(b).total_cmp(&score(a)));
    ended.into_iter().take(request.choices as usize).map(|(_, tokens, _)| tokens).collect()
}
