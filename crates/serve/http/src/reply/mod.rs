//! Replies in each API's shapes. A reply can be a hundred times the size of its log, so it is never held whole.

mod anthropic;
mod blocks;
mod body;
mod choice;
mod logprobs;
mod message;
mod responses;
mod tokens;

use serde_json::{Value, json};

use self::body::Out;
pub use self::body::Pieces;
use self::choice::Part;
pub use self::tokens::found;
use crate::ApiError;
use crate::front_end::unix_seconds;
use crate::generation::Generation;
use crate::parse::Route;

/// Waits for every choice to end, so that a failure can still have its status.
pub async fn whole(mut generation: Generation) -> Result<Pieces, ApiError> {
    while generation.next().await?.is_some() {}
    Ok(match generation.job.format.route {
        Route::Chat | Route::Completion => Pieces::new(async move |out| write_whole(&generation, &out).await),
        Route::Responses => Pieces::new(async |out| responses::Writer::new(generation, out).write_whole().await),
        Route::Messages => Pieces::new(async move |out| anthropic::write_whole(&generation, &out).await),
    })
}

/// Server-sent events, for each token that has something to show.
pub fn stream(mut generation: Generation) -> Pieces {
    let pieces = match generation.job.format.route {
        Route::Chat | Route::Completion => Pieces::new(|out| async move {
            if let Err(error) = write_events(&mut generation, &out).await {
                out.raw(&format!("data: {}\n\n", error.to_json()));
            }
            out.raw("data: [DONE]\n\n");
        }),
        Route::Responses => Pieces::new(async |out| responses::Writer::new(generation, out).write_stream().await),
        Route::Messages => Pieces::new(async move |out| anthropic::write_stream(&mut generation, &out).await),
    };
    pieces.kept_alive()
}

async fn write_whole(generation: &Generation, out: &Out) {
    out.raw(&opening(generation));
    for choice in 0..generation.choices() {
        out.raw(if choice > 0 { "," } else { "" });
        Part::whole(generation, choice).write(out, &mut 0).await;
    }
    out.raw("]");
    if generation.job.format.route == Route::Chat {
        Part::whole(generation, 0).write_prompt_members(out).await;
    }
    out.member("usage", usage(generation));
    out.raw("}");
}

async fn write_events(generation: &mut Generation, out: &Out) -> Result<(), ApiError> {
    let opening = format!("data: {}", opening(generation));
    let mut text_offsets = vec![0; generation.choices()];
    while let Some(step) = generation.next().await? {
        let format = &generation.job.format;
        let part = Part::step(generation, &step);
        if part.is_blank() {
            continue;
        }
        out.raw(&opening);
        part.write(out, &mut text_offsets[step.choice]).await;
        out.raw("]");
        if format.route == Route::Chat && step.choice == 0 {
            part.write_prompt_members(out).await;
        }
        if format.usage_at_end {
            out.member("usage", format.usage_in_chunks.then(|| usage(generation)));
        }
        out.raw("}\n\n");
    }
    if generation.job.format.usage_at_end {
        out.raw(&format!("{opening}],\"usage\":{}}}\n\n", usage(generation)));
    }
    Ok(())
}

/// A reply or a chunk, up to its first choice.
fn opening(generation: &Generation) -> String {
    let format = &generation.job.format;
    let (prefix, object) = match format.route {
        Route::Completion => ("cmpl", "text_completion"),
        _ if format.stream => ("chatcmpl", "chat.completion.chunk"),
        _ => ("chatcmpl", "chat.completion"),
    };
    let (id, created, model) = (fastrand::u128(..), unix_seconds(), json!(generation.state.model_name()));
    format!(r#"{{"id":"{prefix}-{id:032x}","object":"{object}","created":{created},"model":{model},"choices":["#)
}

fn usage(generation: &Generation) -> Value {
    let usage = generation.usage();
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}
