//! DeepSeek-V3's router, which many later families use: sigmoid scores, and a bias that only sways the choice.

use plimsoll_graph::{Grouped, Route, Scoring, TensorId};

use crate::Error;
use crate::blocks::Builder;
use crate::config::{ModelConfig, most};
use crate::decoder::read_chosen;

#[derive(Clone, Copy)]
pub(crate) struct SigmoidRouter {
    pub count: usize,
    pub chosen: usize,
    pub groups: usize,
    pub kept_groups: usize,
    pub renormalise: bool,
    pub scale: f32,
}

impl SigmoidRouter {
    /// With no groups and no scale.
    pub const fn new(count: usize, chosen: usize) -> Self {
        Self { count, chosen, groups: 1, kept_groups: 1, renormalise: true, scale: 1.0 }
    }

    /// `count_keys` are the two names of the key that counts the experts.
    pub fn read(config: &ModelConfig, count_keys: [&str; 2], defaults: Self) -> Result<Self, Error> {
        config.require_text("scoring_func", "sigmoid", "this family's router scores with sigmoid")?;
        config.require_text("topk_method", "noaux_tc", "this family's router picks with noaux_tc")?;
        let count = config.size(config.spelling(count_keys), defaults.count, most::EXPERTS)?;
        let groups = config.size("n_group", defaults.groups, Grouped::MOST_GROUPS)?;
        let chosen = read_chosen(config, defaults.chosen, count)?;
        let kept_groups = config.size("topk_group", defaults.kept_groups, Grouped::MOST_GROUPS)?;
        if !count.is_multiple_of(groups) || (kept_groups < groups && count < 2 * groups) {
            let expected = format!("a count that divides the {count} experts into twos or more");
            return Err(config.invalid("n_group", &expected));
        }
        if kept_groups > groups || chosen > kept_groups * count / groups {
            let expected = format!("enough of the {groups} groups to hold {chosen} experts");
            return Err(config.invalid("topk_group", &expected));
        }
        let renormalise = config.flag("norm_topk_prob", defaults.renormalise)?;
        let scale = config.positive("routed_scaling_factor", defaults.scale.into())? as f32;
        Ok(Self { count, chosen, groups, kept_groups, renormalise, scale })
    }

    /// `name` is its module, and `bias` its other tensor.
    pub fn build(self, b: &mut Builder, name: &str, bias: String, x: TensorId) -> TensorId {
        let Self { count, chosen, groups, kept_groups: kept, renormalise, scale } = self;
        let scoring = Scoring::Grouped(Grouped { bias: b.table(bias, &[count]), groups, kept, renormalise, scale });
        b.route(name, x, count, Route { chosen, shared: 0, scoring }, None)
    }
}
