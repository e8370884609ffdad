//! Rotary frequencies, from either spelling of a config.

use std::f64::consts::TAU;

use plimsoll_graph::Rope;

use crate::config::{Config, most};
use crate::decoder::Defaults;
use crate::{Error, MAX_CONTEXT};

/// A model's rotations, and the longest context that they reach.
pub(crate) struct Positions {
    pub rope: Rope,
    pub max_context: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Set for the family that has LongRoPE and turns a part of each head: the context that is to be served.
    pub long_rope_for: Option<usize>,
    /// Set for the other families that turn a part of each head: that part, unless the config says otherwise.
    pub turned: Option<f64>,
}

/// Reads `rope_parameters`, or the older `rope_theta` with `rope_scaling`.
pub(crate) fn read(config: &Config, head_dim: usize, defaults: Defaults, options: Options) -> Result<Positions, Error> {
    let objects = [config.object("rope_parameters")?, config.object("rope_scaling")?];
    let theta = config.positive("rope_theta", defaults.theta)?;
    positions(config, objects, head_dim, Defaults { theta, ..defaults }, options)
}

/// For a family whose two kinds of layer turn differently. The older spelling scales only the global ones.
pub(crate) fn read_global_and_local(
    config: &Config,
    head_dim: usize,
    defaults: Defaults,
) -> Result<[Positions; 2], Error> {
    let (newer, older) = (config.section("rope_parameters")?, config.object("rope_scaling")?);
    let read =
        |objects, theta| positions(config, objects, head_dim, Defaults { theta, ..defaults }, Options::default());
    let global = read([newer.object("full_attention")?, older], config.positive("rope_theta", defaults.theta)?)?;
    let local = read([newer.object("sliding_attention")?, None], config.positive("rope_local_base_freq", 1e4)?)?;
    // Gemma 3's context already allows for its scaling.
    Ok([Positions { max_context: local.max_context, ..global }, local])
}

/// From one object. Its type may also be `proportional`, where a head's slowest pairs do not turn at all.
pub(crate) fn read_from(
    config: &Config,
    parameters: Config,
    head_dim: usize,
    defaults: Defaults,
) -> Result<Positions, Error> {
    if parameters.text("rope_type")? != Some("proportional") {
        return positions(config, [Some(parameters), None], head_dim, defaults, Options::default());
    }
    let (share, factor) = (parameters.positive("partial_rotary_factor", 1.0)?, parameters.positive("factor", 1.0)?);
    if share > 1.0 {
        return Err(parameters.invalid("partial_rotary_factor", "at most 1"));
    }
    let theta = parameters.positive("rope_theta", defaults.theta)?;
    let mut positions = positions(config, [None, None], head_dim, Defaults { theta, ..defaults }, Options::default())?;
    let turning = (share * head_dim as f64 / 2.0) as usize;
    for (pair, frequency) in positions.rope.frequencies.iter_mut().enumerate() {
        *frequency = if pair < turning { *frequency / factor as f32 } else { 0.0 };
    }
    Ok(positions)
}

/// What DeepSeek multiplies its scores by, to make up for a stretched context.
pub(crate) fn sharpness(config: &Config) -> Result<f64, Error> {
    let parameters = config.object("rope_scaling")?.unwrap_or(config.section("rope_parameters")?);
    let weight = parameters.number("mscale_all_dim", 0.0)?;
    if weight == 0.0 || parameters.text("rope_type")?.or(parameters.text("type")?).is_none_or(|it| it == "default") {
        return Ok(1.0);
    }
    Ok((1.0 + 0.1 * weight * parameters.required_positive("factor")?.max(1.0).ln()).powi(2))
}

/// Where a config has both objects, the older wins, as in transformers: it is the one that people add by hand.
fn positions(
    config: &Config,
    objects: [Option<Config>; 2],
    head_dim: usize,
    defaults: Defaults,
    options: Options,
) -> Result<Positions, Error> {
    let pairs_in = |fraction: f64| (head_dim as f64 * fraction) as usize / 2;
    let (mut theta, mut pairs) = (defaults.theta, pairs_in(options.turned.unwrap_or(1.0)));
    let turns_part = options.long_rope_for.is_some() || options.turned.is_some();
    for object in std::iter::once(config).chain(objects.iter().flatten()) {
        let Some(fraction) = object.optional_positive("partial_rotary_factor")? else { continue };
        pairs = pairs_in(fraction);
        if fraction != 1.0 && (!turns_part || fraction > 1.0 || pairs == 0) {
            return Err(object.unsupported("partial_rotary_factor", "this model cannot turn that part of a head"));
        }
    }
    if pairs == 0 {
        return Err(config.invalid("head_dim", "large enough for the part of it that turns to hold a pair"));
    }
    for object in objects.iter().flatten() {
        theta = object.positive("rope_theta", theta)?;
    }
    let context = config.size("max_position_embeddings", defaults.max_positions, most::POSITIONS)? as f64;
    let frequencies = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64)).collect();
    let mut table = Table { frequencies, theta, magnitude: 1.0, context };
    if let Some(parameters) = objects.iter().flatten().last() {
        table.scale(config, parameters, options)?;
    }
    let frequencies = table.frequencies.iter().map(|&frequency| frequency as f32).collect();
    Ok(Positions {
        rope: Rope { frequencies, magnitude: table.magnitude as f32 },
        max_context: (table.context as usize).clamp(1, MAX_CONTEXT),
    })
}

struct Table {
    frequencies: Vec<f64>,
    theta: f64,
    magnitude: f64,
    context: f64,
}

impl Table {
    fn scale(&mut self, config: &Config, parameters: &Config, options: Options) -> Result<(), Error> {
        let key = if parameters.has("rope_type") { "rope_type" } else { "type" };
        match (parameters.text(key)?.unwrap_or("default"), options.long_rope_for) {
            ("default", _) => Ok(()),
            ("longrope" | "su" | "yarn", Some(context)) => self.long(config, parameters, context),
            ("linear", _) => self.linear(parameters),
            ("llama3", _) => self.llama3(parameters),
            ("yarn", _) => self.yarn(parameters),
            _ => Err(parameters.unsupported(
                key,
                "the RoPE types that work are default, linear, llama3 and yarn, and longrope for phi3",
            )),
        }
    }

    /// Each frequency has a factor of its own, from one of two lists. transformers changes lists as a sequence grows,
    /// which would spoil cached keys; like vLLM, we choose once, by the context that is served.
    fn long(&mut self, config: &Config, parameters: &Config, context: usize) -> Result<(), Error> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original = config.positive(ORIGINAL, parameters.positive(ORIGINAL, 4096.0)?)?;
        let [short, long] =
            ["short_factor", "long_factor"].map(|key| parameters.positives(key, self.frequencies.len()));
        let (short, long) = (short?, long?);
        let factors = if context as f64 > original { long } else { short };
        self.frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
        let factor = parameters.positive("factor", self.context / original)?;
        self.magnitude =
            parameters.positive("attention_factor", (1.0 + factor.max(1.0).ln() / original.ln()).sqrt())?;
        Ok(())
    }

    fn linear(&mut self, parameters: &Config) -> Result<(), Error> {
        let factor = parameters.required_positive("factor")?;
        self.slow_down(factor, |_, _| 1.0);
        self.context *= factor;
        Ok(())
    }

    /// Slows the rotations that turned only a few times over the original context, and keeps the fast ones.
    fn llama3(&mut self, parameters: &Config) -> Result<(), Error> {
        let factor = parameters.required_positive("factor")?;
        let few = parameters.required_positive("low_freq_factor")?;
        let many = parameters.required_positive("high_freq_factor")?;
        let original = parameters.positive("original_max_position_embeddings", self.context)?;
        self.slow_down(factor, |_, frequency| 1.0 - ramp(original * frequency / TAU, few, many));
        Ok(())
    }

    /// The same idea, with the blend linear in the pair's index, and with sharper attention to make up for it.
    fn yarn(&mut self, parameters: &Config) -> Result<(), Error> {
        let original = parameters.positive("original_max_position_embeddings", self.context)?;
        let factor = parameters.positive("factor", self.context / original)?;
        let pairs = self.frequencies.len() as f64;
        let pair_that_turns = |times: f64| pairs * (original / (times * TAU)).ln() / self.theta.ln();
        let mut first = pair_that_turns(parameters.positive("beta_fast", 32.0)?);
        let mut last = pair_that_turns(parameters.positive("beta_slow", 1.0)?);
        if parameters.flag("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        self.slow_down(factor, |pair, _| ramp(pair as f64, first.max(0.0), last.min(2.0 * pairs - 1.0)));

        let sharpness = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let (above, below) = (parameters.number("mscale", 0.0)?, parameters.number("mscale_all_dim", 0.0)?);
        let implied = if above != 0.0 && below != 0.0 { sharpness(above) / sharpness(below) } else { sharpness(1.0) };
        self.magnitude = parameters.positive("attention_factor", implied)?;
        self.context = self.context.max(original * factor);
        Ok(())
    }

    /// Moves each frequency the given share of the way to `frequency / factor`.
    fn slow_down(&mut self, factor: f64, share: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair, *frequency);
            *frequency *= 1.0 - share + share / factor;
        }
    }
}

/// 0 up to `from`, 1 from `to`, and a straight line between.
fn ramp(x: f64, from: f64, to: f64) -> f64 {
    let length = if from == to { 1e-3 } else { to - from };
    ((x - from) / length).clamp(0.0, 1.0)
}
