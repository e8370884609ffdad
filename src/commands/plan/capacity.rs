//! The reverse questions for our own engine, and context against users for both. A user is a request of the full length.

use std::fmt::{self, Display, Formatter};

use plimsoll_planner::{Fitted, Memory, Problem};
use plimsoll_vllm_forecast::{Cards, VllmSetup};
use serde::Serialize;

use super::{Plan, counted};

/// A curve has a point at each power of two up to this.
pub const CURVE_USERS_MAX: u64 = 256;

#[derive(Serialize)]
pub struct Capacity {
    users: usize,
    longest_context: Option<usize>,
    fewest_cards: Option<Cards>,
    users_at_context: usize,
    #[serde(skip)]
    context: usize,
    #[serde(skip)]
    is_on_cards: bool,
}

pub struct Curve {
    pub engine: String,
    /// Users, and their longest context.
    pub points: Vec<(u64, u64)>,
}

impl Capacity {
    pub fn of(problem: &Problem, Fitted { ledger, plan, .. }: &Fitted, users: usize) -> Self {
        let (context, is_on_cards) = (ledger.max_model_len, matches!(problem.memory, Memory::Cards(..)));
        let ranks = is_on_cards.then(|| problem.fewest_ranks(context, users)).flatten();
        Self {
            users,
            longest_context: problem.longest_context(plan, users),
            fewest_cards: ranks.map(|ranks| Cards { tensor_parallel: ranks as u64, pipeline_parallel: 1 }),
            users_at_context: if ledger.fits { ledger.max_num_seqs.min(ledger.max_concurrency as usize) } else { 0 },
            context,
            is_on_cards,
        }
    }
}

impl Display for Capacity {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let users = counted(self.users as u64, "user");
        let rows = [
            (format!("users at {} tokens each", self.context), Some(self.users_at_context.to_string())),
            (format!("longest context for {users}"), self.longest_context.map(|tokens| tokens.to_string())),
            (format!("fewest such cards for {users}"), self.fewest_cards.map(|cards| cards.count().to_string())),
        ];
        answers(f, &rows[..if self.is_on_cards { 3 } else { 2 }])
    }
}

pub fn answers(f: &mut Formatter, rows: &[(String, Option<String>)]) -> fmt::Result {
    writeln!(f, "\nWith the other flags as they are:")?;
    rows.iter()
        .try_for_each(|(question, answer)| writeln!(f, "  {question:<38}{}", answer.as_deref().unwrap_or("none")))
}

impl Curve {
    pub fn ours(problem: &Problem, fitted: &Fitted, flags: &Plan) -> Option<Self> {
        let longest = |users| Some(problem.longest_context(&fitted.plan, users as usize)? as u64);
        Self::for_page("Plimsoll".into(), flags, longest)
    }

    pub fn vllms(setup: &VllmSetup, flags: &Plan) -> Option<Self> {
        Self::for_page(format!("vLLM {}", setup.version), flags, |users| setup.longest_context(users))
    }

    fn for_page(engine: String, flags: &Plan, longest: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        flags.shared.html.as_ref()?;
        let users = (0..=CURVE_USERS_MAX.ilog2()).map(|bits| 1 << bits);
        Some(Self { engine, points: users.map_while(|users| Some((users, longest(users)?))).collect() })
    }
}
