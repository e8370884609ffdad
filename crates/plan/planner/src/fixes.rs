//! Flags that would make a plan fit. Each is planned again before it is offered.

use plimsoll_graph::{CacheType, Precision, WeightType};

use crate::budget::OverheadsFor;
use crate::fit::{Trial, USEFUL_CONTEXT, halve};
use crate::{Budget, Bytes, CardBudget, Cause, Fix, MIB, Memory, Problem, Settings};

impl Problem<'_> {
    /// Least harmful first.
    pub(crate) fn fixes(&self, failed: &Trial) -> Vec<Fix> {
        let mut fixes = Vec::new();
        if let Memory::Cards(card, overheads) = self.memory {
            fixes.extend(self.more_of_the_card(card, overheads));
        }
        if failed.cause != Some(Cause::WeightsDoNotFit) {
            fixes.extend(self.smaller_settings(failed));
        }
        fixes.extend(match self.memory {
            Memory::Process { budget, local_ranks } => self.higher_limit(failed, budget, local_ranks),
            Memory::Cards(..) => self.more_cards(),
        });
        fixes.extend(self.fewer_bits());
        fixes
    }

    fn smaller_settings(&self, failed: &Trial) -> Vec<Fix> {
        let single = [self.other_cache(failed), self.smaller_step(failed), self.shorter_context()];
        let fixes: Vec<Fix> = single.into_iter().flatten().collect();
        if fixes.is_empty() { self.everything_smaller().into_iter().collect() } else { fixes }
    }

    /// Lifts whichever of the user's two caps are set.
    fn more_of_the_card(&self, card: CardBudget, overheads: OverheadsFor) -> Option<Fix> {
        let whole = CardBudget { utilization: 1.0, limit: None, ..card };
        if whole.bytes() == card.bytes() {
            return None;
        }
        let context = Problem { memory: Memory::Cards(whole, overheads), ..*self }.fitting()?.context;
        let utilization = (card.utilization < 1.0).then(|| ("--gpu-memory-utilization", "1".into()));
        let limit = card.limit.map(|_| ("--memory-limit", format!("{}MiB", whole.bytes().div_ceil(MIB))));
        let why = format!("All of the card's free memory holds a context of {context}, and leaves none for others.");
        Some(Fix { flags: flags(&utilization.into_iter().chain(limit).collect::<Vec<_>>()), why })
    }

    fn more_cards(&self) -> Option<Fix> {
        let useful = self.settings.max_model_len.unwrap_or(self.max_context.min(USEFUL_CONTEXT));
        self.rank_counts().filter(|&ranks| ranks > self.ranks).find_map(|ranks| {
            let context = Self { ranks, ..*self }.fitting().filter(|attempt| attempt.context >= useful)?.context;
            let why = format!("{ranks} such cards hold the model and a context of {context}.");
            Some(Fix { flags: flags(&[("--tensor-parallel-size", ranks)]), why })
        })
    }

    fn fitting(&self) -> Option<Trial> {
        Some(self.solve()).filter(|attempt| attempt.cause.is_none())
    }

    /// As much cache as is left, where the user asked for too much; otherwise just enough for one sequence.
    fn other_cache(&self, failed: &Trial) -> Option<Fix> {
        let Trial { plan, context, .. } = failed;
        let blocks = plan.cache.blocks_per_sequence(*context, plan.limits.tokens).max(plan.blocks.into());
        let bytes = blocks.saturating_mul(plan.cache.block_bytes());
        let context = self.with(Settings { kv_cache_bytes: Some(bytes), ..self.settings }).fitting()?.context;
        let why = format!("A cache of {} fits, and holds a sequence of {context} tokens.", Bytes(bytes));
        Some(Fix { flags: flags(&[("--kv-cache-memory-bytes", bytes)]), why })
    }

    fn smaller_step(&self, failed: &Trial) -> Option<Fix> {
        let mut step = failed.plan.limits;
        while halve(step) != step {
            step = halve(step);
            let (max_num_seqs, max_num_batched_tokens) = (Some(step.sequences), Some(step.tokens));
            if self.with(Settings { max_num_seqs, max_num_batched_tokens, ..self.settings }).fitting().is_some() {
                return Some(Fix {
                    flags: flags(&[("--max-num-seqs", step.sequences), ("--max-num-batched-tokens", step.tokens)]),
                    why: "Smaller steps need smaller buffers, but serve fewer requests at a time.".into(),
                });
            }
        }
        None
    }

    fn shorter_context(&self) -> Option<Fix> {
        let max_context = self.settings.max_model_len?;
        let open = Settings { max_model_len: None, ..self.settings };
        let context = Self { max_context, ..self.with(open) }.fitting()?.context;
        self.with(Settings { max_model_len: Some(context), ..open }).fitting()?;
        Some(Fix { flags: flags(&[("--max-model-len", context)]), why: "A context of this length fits.".into() })
    }

    /// What Plimsoll would have picked by itself.
    fn everything_smaller(&self) -> Option<Fix> {
        let Settings { precision, no_in_place, gather_logits, max_model_len, .. } = self.settings;
        let open = Settings { precision, no_in_place, gather_logits, ..Settings::default() };
        let max_context = max_model_len.unwrap_or(self.max_context);
        let Trial { plan, context, .. } = Self { max_context, ..self.with(open) }.fitting()?;
        let (step, cache) = (plan.limits, self.settings.kv_cache_bytes.map(|_| plan.cache_bytes()));
        let (max_num_seqs, max_num_batched_tokens) = (Some(step.sequences), Some(step.tokens));
        let chosen = Settings {
            max_model_len: Some(context),
            max_num_seqs,
            max_num_batched_tokens,
            kv_cache_bytes: cache,
            ..open
        };
        self.with(chosen).fitting()?;
        let mut all = flags(&[
            ("--max-model-len", context),
            ("--max-num-seqs", step.sequences),
            ("--max-num-batched-tokens", step.tokens),
        ]);
        all.extend(cache.into_iter().flat_map(|bytes| flags(&[("--kv-cache-memory-bytes", bytes)])));
        Some(Fix { flags: all, why: "No single change is enough, but these together fit.".into() })
    }

    /// The cache alone, the weights alone, both if neither is enough, and 4 bits as the last resort.
    fn fewer_bits(&self) -> Vec<Fix> {
        let now = self.settings.precision;
        let fp8 = (("--kv-cache-dtype", "fp8"), "An 8-bit cache");
        let int8 = (("--quantization", "int8"), "Weights in 8 bits");
        let offer = |precision: Precision, changes: &[(&str, &str)], what: &str| {
            let context = self.with(Settings { precision, ..self.settings }).fitting()?.context;
            let why = format!("{what} would leave room for a context of {context}, at some cost in accuracy.");
            Some(Fix { flags: flags(changes), why })
        };
        let cache = offer(Precision { cache: CacheType::Fp8, ..now }, &[fp8.0], fp8.1);
        let weights = offer(Precision { weights: WeightType::Int8, ..now }, &[int8.0], int8.1);
        let both = Precision { weights: WeightType::Int8, cache: CacheType::Fp8 };
        match (cache, weights) {
            (None, None) => {
                let int4 = || {
                    offer(
                        Precision { weights: WeightType::Int4, ..now },
                        &[("--quantization", "int4")],
                        "Weights in 4 bits",
                    )
                };
                offer(both, &[int8.0, fp8.0], "Weights and cache in 8 bits").or_else(int4).into_iter().collect()
            }
            (cache, weights) => cache.into_iter().chain(weights).collect(),
        }
    }

    /// Not offered beyond what the machine has, unless the user is already planning for a larger one.
    fn higher_limit(&self, failed: &Trial, budget: Budget, local_ranks: usize) -> Option<Fix> {
        let context = self.settings.max_model_len.unwrap_or(self.max_context.min(USEFUL_CONTEXT));
        let mebibytes = self.needed(failed, context).div_ceil(MIB);
        let (limit, available) = (mebibytes.checked_mul(MIB)?, budget.available);
        if limit > available && budget.bytes() <= available {
            return None;
        }
        let budget = Budget { limit: Some(limit), available };
        Self { memory: Memory::Process { budget, local_ranks }, ..*self }.fitting()?;
        let why = format!("That much holds the model and a sequence of {context} tokens.");
        Some(Fix { flags: flags(&[("--memory-limit", format!("{mebibytes}MiB"))]), why })
    }

    /// The least that the process or a card needs for this context, with the cache that the user asked for.
    pub(crate) fn needed(&self, failed: &Trial, context: usize) -> u64 {
        let mut plan = failed.plan.clone();
        let asked = self.settings.kv_cache_bytes.unwrap_or(0) / plan.cache.block_bytes();
        let blocks = plan.cache.blocks_per_sequence(context, plan.limits.tokens).max(asked);
        self.total(&mut plan, context, blocks)
    }
}

fn flags(pairs: &[(&str, impl ToString)]) -> Vec<String> {
    pairs.iter().flat_map(|(flag, value)| [flag.to_string(), value.to_string()]).collect()
}
