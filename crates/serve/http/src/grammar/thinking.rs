//! A limit on the tokens of an output's reasoning. When it is spent, the reasoning is closed for the model.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::trigger::Trigger;

#[derive(Serialize, Deserialize)]
pub struct ThinkingBudget {
    pub tokens: u32,
    pub opener: String,
    pub closer: String,
    /// The prompt has opened the reasoning.
    pub is_open: bool,
    /// If not, the opener counts only at the start, and is text of the answer anywhere else.
    pub opens_anywhere: bool,
}

#[derive(Clone)]
pub struct Meter {
    left: u32,
    opener: Trigger,
    closer: Trigger,
    is_open: bool,
    opens_anywhere: bool,
    is_blank: bool,
    closing: Arc<[u32]>,
    /// Those of `closing` that the output ends with.
    closed: usize,
}

impl Meter {
    pub fn new(budget: ThinkingBudget, closing: Vec<u32>) -> Self {
        let ThinkingBudget { tokens, opener, closer, is_open, opens_anywhere } = budget;
        let [opener, closer] = [opener, closer].map(Trigger::new);
        Self {
            left: tokens,
            opener,
            closer,
            is_open,
            opens_anywhere,
            is_blank: !is_open,
            closing: closing.into(),
            closed: 0,
        }
    }

    /// The token that must come next, if the budget is spent.
    pub fn forced_token(&self) -> Option<u32> {
        self.closing.get(self.closed).copied().filter(|_| self.is_open && self.left == 0)
    }

    pub fn read(&mut self, token: u32, spelling: &[u8]) {
        if !self.is_open {
            self.is_open = (self.opens_anywhere || self.is_blank) && self.opener.push(spelling).is_some();
            self.is_blank &= self.opener.is_under_way() || spelling.trim_ascii().is_empty();
            return;
        }
        self.closed = if self.closing.get(self.closed) == Some(&token) { self.closed + 1 } else { 0 };
        self.left = self.left.saturating_sub(1);
        if self.closer.push(spelling).is_some() {
            (self.is_open, self.closed) = (false, 0);
        }
    }
}
