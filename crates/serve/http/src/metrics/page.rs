//! The page: each model's series, and the server's.

use std::sync::Arc;

use super::Exposition;
use super::families::Families;
use crate::reply::Pieces;
use crate::state::State;

pub fn page(state: Arc<State>, format: Exposition) -> Pieces {
    Pieces::new(move |out| async move {
        let _turn = state.metrics.scrape.lock().await;
        for text in gather(&state).into_texts() {
            for line in format.lines(&text) {
                out.raw(&line);
                out.pause().await;
            }
        }
    })
}

fn gather(state: &State) -> Families {
    let (mut families, models) = (Families::default(), state.model_readings());
    for model in &models {
        families.label(Some(&model.metrics.name));
        model.register(&mut families);
    }
    // The server's own series are a model's too, where there is only one.
    families.label(if let [only] = &models[..] { Some(&only.metrics.name) } else { None });
    let helper_exits = state.fences().map(|fence| fence.endings()).sum();
    state.metrics.register(&mut families, state.places.open(), helper_exits, &state.memory());
    families
}
