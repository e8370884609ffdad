//! A choice that is held to a grammar. Its masks are made elsewhere, so a slow one keeps no step waiting.

use std::sync::Arc;

use plimsoll_request::{EngineError, Grammar, Guide, Mask};
use plimsoll_scheduler::SequenceId;

/// Hands a mask to the step loop, from any thread.
pub(crate) type MaskInbox = Arc<dyn Fn(NextMask) + Send + Sync>;

/// A choice's guide, and the mask of its next draw. They belong to no slot, so preemption leaves them as they are.
pub(crate) struct Guided {
    guide: Box<dyn Guide>,
    /// `None` while the guide works on it. The sequence rests meanwhile.
    pub mask: Option<Mask>,
}

/// The mask that follows a drawn token.
pub(crate) struct NextMask {
    pub id: SequenceId,
    pub token: u32,
    pub mask: Result<Mask, EngineError>,
}

impl Guided {
    pub fn new(grammar: &dyn Grammar, max_tokens: u32) -> Self {
        Self { guide: grammar.guide(max_tokens as usize), mask: Some(grammar.first_mask()) }
    }

    /// A row in which everything is masked still yields a token.
    pub fn check(&self, token: u32) -> Result<(), EngineError> {
        if self.mask.as_ref().is_some_and(|mask| mask.allows(token)) {
            return Ok(());
        }
        Err(EngineError::Request("the request's other settings rule out every token that its grammar allows".into()))
    }

    pub fn advance(&mut self, id: SequenceId, token: u32, inbox: MaskInbox) {
        self.mask = None;
        self.guide.advance(token, Box::new(move |mask| inbox(NextMask { id, token, mask })));
    }
}
