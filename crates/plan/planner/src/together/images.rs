//! Images beside other models. Each model has chosen its own as if the memory were all its own.

use super::Together;
use crate::images::room_in;
use crate::{Fitted, ImageOptions, ModelPlan, Problem, USABLE_CONTEXT};

impl<'a> Together<'a> {
    /// Images shrink until they cost no swaps and at most a quarter of the cache. Those that are optional give way if even
    /// the smallest cost swaps, or a usable context.
    pub(super) fn solve(self) -> Fitted {
        if self.problems.iter().all(|problem| problem.images.is_none()) {
            return self.solve_as_given();
        }
        let smallest = self.with_images(|options| Some(options.smallest()));
        if self.problems.iter().any(|problem| problem.images.is_some_and(|options| options.are_optional)) {
            let text = self.with_images(|options| Some(options.smallest()).filter(|_| !options.are_optional));
            if !smallest.ledger.fits || (text.ledger.fits && !is_as_usable(&smallest, &text)) {
                return text;
            }
        }
        let cache_bytes = smallest.residency.cache_bytes();
        let halvings = (0..usize::BITS).take_while(|&halvings| {
            let is_larger = |options: ImageOptions| {
                options.cap_max() >> halvings > options.processor.cap_min()
                    || options.memory_max >> halvings > options.memory_min
            };
            smallest.ledger.fits && self.problems.iter().filter_map(|problem| problem.images).any(is_larger)
        });
        let mut larger = halvings.map(|halvings| {
            self.with_images(|options| {
                let tokens_max = options.cap_max() >> halvings;
                Some(ImageOptions { tokens_max, memory_max: options.memory_max >> halvings, ..options })
            })
        });
        let is_cheap = |it: &Fitted| {
            let has_cache = it.residency.cache_bytes() >= cache_bytes / 4 * 3;
            has_cache && is_as_usable(it, &smallest) && leaves_room_for_text(it, &smallest)
        };
        larger.find(is_cheap).unwrap_or(smallest)
    }

    pub(super) fn with_images(self, change: impl Fn(ImageOptions<'a>) -> Option<ImageOptions<'a>>) -> Fitted {
        let problems = self.problems.iter().map(|it| Problem { images: it.images.and_then(&change), ..*it });
        self.with(&Vec::from_iter(problems)).solve_as_given()
    }
}

/// The shared cache may give a model a shorter context than it chose its cap for.
fn leaves_room_for_text(fitted: &Fitted, smallest: &Fitted) -> bool {
    let mut models = fitted.residency.models.iter().zip(&smallest.residency.models);
    models.all(|(model, smallest)| cap(model) <= room_in(model.context).max(cap(smallest)))
}

fn cap(model: &ModelPlan) -> usize {
    model.plan.images.map_or(0, |images| images.max_tokens_per_image)
}

fn is_as_usable(fitted: &Fitted, other: &Fitted) -> bool {
    let mut models = fitted.residency.models.iter().zip(&other.residency.models);
    fitted.ledger.fits
        && (other.residency.swaps() || !fitted.residency.swaps())
        && models.all(|(model, other)| model.context >= other.context.min(USABLE_CONTEXT))
}
