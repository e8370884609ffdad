//! Guides, and the thread that moves them on. A slow one keeps no step waiting, and a faulty one ends its request alone.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};

use plimsoll_request::{Grammar, Guide, Mask};
use plimsoll_scheduler::SequenceId;

use crate::rank::describe_panic;
use crate::step_loop::Message;

/// A choice's guide, and the mask of its next draw. They belong to no slot, so preemption leaves them as they are.
pub(crate) struct Guided {
    guide: Box<dyn Guide>,
    mask: Option<Mask>,
}

/// A token on its way to the guides' thread and back. Its sequence rests meanwhile.
pub(crate) struct Turn {
    pub id: SequenceId,
    pub token: u32,
    pub guided: Result<Guided, String>,
}

/// The guides' thread, which ends with the step loop.
pub(crate) fn serve(turns: Receiver<Turn>, reports: &Sender<Message>) {
    for turn in turns {
        let guided = turn.guided.and_then(|guided| guided.after(turn.token));
        reports.send(Message::Guided(Turn { guided, ..turn })).ok();
    }
}

impl Guided {
    pub fn new(grammar: &dyn Grammar, max_tokens: u32) -> Result<Self, String> {
        guarded(|| Self::at(grammar.guide(max_tokens as usize)))
    }

    pub fn mask(&self) -> Option<&Mask> {
        self.mask.as_ref()
    }

    /// A row in which everything is masked still yields a token.
    pub fn check(&self, token: u32) -> Result<(), String> {
        let allowed = self.mask().is_none_or(|mask| mask.allows(token));
        allowed.then_some(()).ok_or_else(|| failure("the request's other settings rule out every token that it allows"))
    }

    fn after(mut self, token: u32) -> Result<Self, String> {
        guarded(|| self.guide.accept(token).and_then(|()| Self::at(self.guide)))
    }

    fn at(mut guide: Box<dyn Guide>) -> Result<Self, String> {
        Ok(Self { mask: guide.mask()?, guide })
    }
}

fn guarded(work: impl FnOnce() -> Result<Guided, String>) -> Result<Guided, String> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.unwrap_or_else(|payload| Err(format!("its guide {}", describe_panic(&*payload)))).map_err(|it| failure(&it))
}

fn failure(reason: &str) -> String {
    format!("the output could not be held to its grammar: {reason}")
}
