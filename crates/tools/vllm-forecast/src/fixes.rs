//! Flags that make a start succeed. Each is planned again, through the same parser as the user's own.

use plimsoll_planner::{Case, Fix};

use crate::levers::{self, Lever, LeverSetting};
use crate::run::VllmRun;
use crate::stage::PipelineStage;
use crate::startup::Startup;
use crate::{Error, Forecast, VllmSetup};

impl VllmSetup<'_> {
    /// The forecast, with fixes if it does not fit.
    pub fn plan(&self) -> Result<Forecast, Error> {
        let mut forecast = self.forecast()?;
        if !forecast.ledger.fits {
            forecast.ledger.fixes = self.fixes()?;
        }
        Ok(forecast)
    }

    /// From the least harmful: single settings, or else a mix of them; then more cards; then smaller weights.
    fn fixes(&self) -> Result<Vec<Fix>, Error> {
        let run = VllmRun::new(self)?;
        let settings = levers::settings(&run);
        let mut found: Vec<Vec<&LeverSetting>> =
            settings.iter().filter_map(|lever| self.surest(|search| search.alone(lever))).collect();
        if found.is_empty() {
            found.extend(self.surest(|search| search.mix(&settings, None)));
        }
        let drastic = [levers::cards(&run), levers::quantization(&run)];
        for lever in &drastic {
            let helped = |search: FixSearch| lever.iter().take(2).find_map(|step| search.mix(&settings, Some(step)));
            let alone = self.surest(|search| search.alone(lever));
            // The fewest cards that work with help are worth knowing, even where more would work alone.
            let is_mildest = alone.as_ref().is_some_and(|steps| steps[0].flags == lever[0].flags);
            found.extend(self.surest(helped).filter(|steps| !is_mildest && steps.len() > 1));
            found.extend(alone);
        }
        Ok(found.iter().map(|steps| self.fix(steps)).collect())
    }

    /// What fits over the whole range of the estimates if anything does, and else what fits at the best guess.
    fn surest<T>(&self, find: impl Fn(FixSearch) -> Option<T>) -> Option<T> {
        let likely = find(FixSearch { setup: self, cases: &[Case::Best] })?;
        find(FixSearch { setup: self, cases: &[Case::Best, Case::High, Case::Low] }).or(Some(likely))
    }

    fn fix(&self, steps: &[&LeverSetting]) -> Fix {
        let costs: Vec<&str> = steps.iter().map(|step| step.cost.as_str()).collect();
        let is_sure = FixSearch { setup: self, cases: &[Case::High, Case::Low] }.fits(steps.iter().copied());
        let mut why = format!("{}{}.", costs.join("; "), if is_sure { "" } else { "; and it is close" });
        why[..1].make_ascii_uppercase();
        Fix { flags: steps.iter().flat_map(|step| step.flags.clone()).collect(), why }
    }

    /// The cache's concurrency, if the start succeeds in each of these cases.
    pub(crate) fn succeeds(&self, flags: &[impl AsRef<str>], cases: &[Case]) -> Option<f64> {
        let setup = self.with(flags).ok()?;
        let run = VllmRun::new(&setup).ok()?;
        let stages = PipelineStage::all(&run);
        let mut startups = cases.iter().map(|&case| Startup::new(&run, &stages, case));
        startups
            .try_fold(f64::MAX, |least, startup| startup.failure().is_none().then(|| least.min(startup.concurrency())))
    }
}

#[derive(Clone, Copy)]
struct FixSearch<'a> {
    setup: &'a VllmSetup<'a>,
    cases: &'a [Case],
}

impl FixSearch<'_> {
    fn fits<'s>(self, steps: impl IntoIterator<Item = &'s LeverSetting>) -> bool {
        let flags: Vec<&String> = steps.into_iter().flat_map(|step| &step.flags).collect();
        self.setup.succeeds(&flags, self.cases).is_some()
    }

    fn alone(self, lever: &Lever) -> Option<Vec<&LeverSetting>> {
        lever.iter().find(|&step| self.fits([step])).map(|step| vec![step])
    }

    /// Pulls every lever all the way, then eases each back as far as still fits, the most harmful first.
    fn mix<'s>(self, levers: &'s [Lever], fixed: Option<&'s LeverSetting>) -> Option<Vec<&'s LeverSetting>> {
        let mut chosen: Vec<Option<&LeverSetting>> = levers.iter().map(|lever| lever.last()).chain([fixed]).collect();
        let mut choose = |lever: usize, steps: Vec<Option<&'s LeverSetting>>| {
            steps.into_iter().any(|step| {
                chosen[lever] = step;
                self.fits(chosen.iter().flatten().copied())
            })
        };
        // A budget can be too large as well as too small, so it starts at the largest that works.
        let mut budgets: Vec<Option<&LeverSetting>> = levers[0].iter().map(Some).collect();
        let raising = budgets.iter().flatten().take_while(|step| step.raises_budget).count();
        budgets[..raising].reverse();
        budgets.insert(raising, None);
        if !choose(0, budgets) {
            return None;
        }
        for (index, lever) in levers.iter().enumerate().rev() {
            choose(index, [None].into_iter().chain(lever.iter().map(Some)).collect());
        }
        Some(chosen.into_iter().flatten().collect())
    }
}
