//! The families of a page. Each is encoded alone, so the page's text is never held whole.

use std::borrow::Cow;

use prometheus_client::encoding::text::encode_registry;
use prometheus_client::registry::{Metric, Registry};

#[derive(Default)]
pub struct Families {
    /// For whatever is registered next.
    labels: Vec<(Cow<'static, str>, Cow<'static, str>)>,
    parts: Vec<(String, Registry)>,
}

impl Families {
    /// Gives a model's labels, or none, to the series that follow.
    pub fn label(&mut self, model_name: Option<&str>) {
        let labels = |name: &str| vec![("model_name".into(), name.to_owned().into()), ("engine".into(), "0".into())];
        self.labels = model_name.map(labels).unwrap_or_default();
    }

    /// Each model may register the same name.
    pub fn register(&mut self, name: &str, help: &str, metric: impl Metric) {
        let mut registry = Registry::with_labels(self.labels.iter().cloned());
        registry.register(name, help, metric);
        self.parts.push((name.to_owned(), registry));
    }

    /// OpenMetrics text. A family's samples must stand together, under one description.
    pub fn into_texts(mut self) -> impl Iterator<Item = String> {
        self.parts.sort_by(|a, b| a.0.cmp(&b.0));
        let mut last = String::new();
        let texts = self.parts.into_iter().map(move |(name, registry)| {
            let mut text = String::new();
            encode_registry(&mut text, &registry).expect("a string takes any text");
            if name == last {
                text = text.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
            }
            last = name;
            text
        });
        texts.chain(["# EOF\n".to_owned()])
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::gauge::ConstGauge;

    use super::*;

    #[test]
    fn the_samples_of_two_models_stand_together() {
        let mut families = Families::default();
        for model in ["a", "b"] {
            families.label(Some(model));
            families.register("x", "X", ConstGauge::new(1));
            families.register("y", "Y", ConstGauge::new(2));
        }
        let page = String::from_iter(families.into_texts()).replace("model_name=", "").replace(",engine=\"0\"", "");
        let expected = "# HELP x X.\n# TYPE x gauge\nx{\"a\"} 1\nx{\"b\"} 1\n\
                        # HELP y Y.\n# TYPE y gauge\ny{\"a\"} 2\ny{\"b\"} 2\n# EOF\n";
        assert_eq!(page, expected);
    }
}
