//! The keys that choose an image's size. A processor's files, a server's flags and a request may each give them.

use serde_json::{Map, Value};

use crate::processor::Rule;
use crate::settings::Settings;
use crate::sizing::{TILED_EDGE_MAX, TRAINED_BUDGETS};
use crate::{Error, Processor};

/// They are for video, or choose between implementations.
const IGNORED: [&str; 8] =
    ["fps", "num_frames", "max_frames", "min_frames", "do_sample_frames", "videos_kwargs", "use_fast", "truncation"];
const NESTED: &str = "images_kwargs";
const PIXELS_MAX: u32 = 1 << 30;

impl Processor {
    /// With vLLM's `mm_processor_kwargs`. `max_pixels` works for every family, as a cap of that many pixels' tokens.
    pub fn with_options(&self, options: &Map<String, Value>) -> Result<Processor, Error> {
        let known = match self.rule {
            Rule::Tiles { .. } => "max_pixels, size, do_image_splitting",
            Rule::Area { .. } => "max_pixels, min_pixels, size",
            Rule::Budget { .. } => "max_pixels, max_soft_tokens",
            Rule::Square { .. } => "max_pixels, do_pan_and_scan",
        };
        let mut flat = options.clone();
        if let Some(Value::Object(nested)) = options.get(NESTED) {
            flat.remove(NESTED);
            flat.extend(nested.clone());
        }
        flat.retain(|key, value| !value.is_null() && !IGNORED.contains(&key.as_str()));
        if let Some(key) = flat.keys().find(|&key| !known.split(", ").any(|name| name == key)) {
            return Err(Error::UnknownOption { key: format!("{:?}", String::from_iter(key.chars().take(60))), known });
        }
        let mut processor = self.clone();
        processor.take_sizes(Settings { json: &Value::Object(flat), owner: "" })?;
        Ok(processor)
    }

    /// The least cap that honours the options which made this processor. It is zero where they ask for no size.
    pub fn cap_asked(&self, options: &Map<String, Value>) -> usize {
        let tops = [Some(options), options.get(NESTED).and_then(Value::as_object)].into_iter().flatten();
        let all = tops.flat_map(|top| [Some(top), top.get("size").and_then(Value::as_object)]).flatten();
        let gives =
            |keys: &[&str]| all.clone().flatten().any(|(key, value)| keys.contains(&&**key) && !value.is_null());
        match self.rule {
            _ if gives(&["max_pixels", "longest_edge", "max_soft_tokens"]) => self.cap_max(),
            Rule::Area { pixels_min, .. } if gives(&["min_pixels", "shortest_edge"]) => self.tokens_in(pixels_min),
            _ => 0,
        }
    }

    pub(crate) fn take_sizes(&mut self, given: Settings) -> Result<(), Error> {
        let pixels = |key| Ok::<_, Error>(given.number(key, 1..=PIXELS_MAX)?.map(u64::from));
        let names = |keys: &[&str]| match given.get("size") {
            Value::Null => Ok(()),
            Value::Object(size) if size.iter().all(|(key, value)| value.is_null() || keys.contains(&&**key)) => Ok(()),
            _ => Err(given.invalid("size", format!("an object with {}", keys.join(" or ")))),
        };
        match &mut self.rule {
            Rule::Area { pixels_min, pixels_max, .. } => {
                names(&["shortest_edge", "longest_edge", "min_pixels", "max_pixels"])?;
                let least = given.number("min_pixels", 0..=PIXELS_MAX)?.map(u64::from);
                *pixels_min =
                    least.or(pixels("size.shortest_edge")?).or(pixels("size.min_pixels")?).unwrap_or(*pixels_min);
                let most = pixels("max_pixels")?.or(pixels("size.longest_edge")?).or(pixels("size.max_pixels")?);
                *pixels_max = most.unwrap_or(*pixels_max);
                return Ok(());
            }
            Rule::Tiles { longest_edge, split, .. } => {
                names(&["longest_edge"])?;
                *longest_edge = given.number("size.longest_edge", 1..=TILED_EDGE_MAX)?.unwrap_or(*longest_edge);
                *split = given.flag("do_image_splitting")?.unwrap_or(*split);
            }
            Rule::Budget { tokens, .. } => match given.get("max_soft_tokens") {
                Value::Null => {}
                asked => {
                    let trained = TRAINED_BUDGETS.into_iter().find(|&budget| asked.as_f64() == Some(budget as f64));
                    *tokens = trained.ok_or_else(|| given.invalid("max_soft_tokens", "70, 140, 280, 560 or 1120"))?;
                }
            },
            Rule::Square { .. } => given.require("do_pan_and_scan", false)?,
        }
        if let Some(pixels) = pixels("max_pixels")? {
            self.cap = self.tokens_in(pixels);
        }
        Ok(())
    }
}
