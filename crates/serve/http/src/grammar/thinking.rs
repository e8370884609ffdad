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
}

#[derive(Clone)]
pub struct Meter {
    left: u32,
    opener: Trigger,
    closer: Trigger,
    is_open: bool,
    closing: Arc<[u32]>,
    /// Those of `closing` that the output ends with.
    closed: usize,
}

impl Meter {
    pub fn new(ThinkingBudget { tokens, opener, closer, is_open }: ThinkingBudget, closing: Vec<u32>) -> Self {
        let [opener, closer] = [opener, closer].map(Trigger::new);
        Self { left: tokens, opener, closer, is_open, closing: closing.into(), closed: 0 }
    }

    /// The token that must come next, if the budget is spent.
    pub fn forced_token(&self) -> Option<u32> {
        self.closing.get(self.closed).copied().filter(|_| self.is_open && self.left == 0)
    }

    pub fn read(&mut self, token: u32, spelling: &[u8]) {
        if !self.is_open {
            self.is_open = self.opener.push(spelling).is_some();
            return;
        }
        self.closed = if self.closing.get(self.closed) == Some(&token) { self.closed + 1 } else { 0 };
        self.left = self.left.saturating_sub(1);
        if self.closer.push(spelling).is_some() {
            (self.is_open, self.closed) = (false, 0);
        }
    }
}
