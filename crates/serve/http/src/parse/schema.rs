//! The JSON schemas of the bodies, from the types that read them.

use schemars::{Schema, SchemaGenerator, json_schema};

use super::anthropic::MessagesFields;
use super::chat::ChatFields;
use super::completions::CompletionFields;
use super::constraint::ConstraintFields;
use super::images::ImageFields;
use super::lookup::{DetokenizeFields, TokenizeFields};
use super::options::{ChoiceFields, OutputFields};
use super::pooled::{CutFields, InputFields, PairFields, PoolRoute, RerankFields, ScoreFields, VectorFields};
use super::request::TemplateFields;
use super::responses::ResponsesFields;
use super::sampling::SamplingFields;
use super::{Api, Lookup, ModelField};

impl Api {
    pub fn body_schema(self, types: &mut SchemaGenerator) -> Schema {
        let (template, choices) = (types.subschema_for::<TemplateFields>(), types.subschema_for::<ChoiceFields>());
        let mut groups = match self {
            Self::Chat => vec![types.subschema_for::<ChatFields>(), template, choices],
            Self::Completion => vec![types.subschema_for::<CompletionFields>(), choices],
            Self::Responses => vec![types.subschema_for::<ResponsesFields>(), template],
            Self::Messages => vec![types.subschema_for::<MessagesFields>(), template],
        };
        groups.extend((self != Self::Completion).then(|| types.subschema_for::<ImageFields>()));
        groups.extend([
            types.subschema_for::<ModelField>(),
            types.subschema_for::<SamplingFields>(),
            types.subschema_for::<OutputFields>(),
            types.subschema_for::<ConstraintFields>(),
        ]);
        json_schema!({"allOf": groups})
    }
}

impl PoolRoute {
    pub fn body_schema(self, types: &mut SchemaGenerator) -> Schema {
        let mut groups = vec![types.subschema_for::<ModelField>(), types.subschema_for::<CutFields>()];
        let either = json_schema!({"anyOf": [{"required": ["input"]}, types.subschema_for::<ChatFields>()]});
        let inputs = [types.subschema_for::<InputFields>(), types.subschema_for::<TemplateFields>(), either];
        match self {
            Self::Embed => groups.extend(inputs.into_iter().chain([types.subschema_for::<VectorFields>()])),
            Self::Classify => groups.extend(inputs),
            Self::Rerank => groups.extend([types.subschema_for::<RerankFields>(), types.subschema_for::<PairFields>()]),
            Self::Score => groups.extend([types.subschema_for::<ScoreFields>(), types.subschema_for::<PairFields>()]),
        }
        json_schema!({"allOf": groups})
    }
}

impl Lookup {
    pub fn body_schema(self, types: &mut SchemaGenerator) -> Schema {
        let (model, template) = (types.subschema_for::<ModelField>(), types.subschema_for::<TemplateFields>());
        let images = types.subschema_for::<ImageFields>();
        match self {
            Self::Tokenize => json_schema!({
                "allOf": [model, types.subschema_for::<TokenizeFields>(), template, images],
                "anyOf": [{"required": ["prompt"]}, types.subschema_for::<ChatFields>()],
            }),
            Self::Detokenize => json_schema!({"allOf": [model, types.subschema_for::<DetokenizeFields>()]}),
            Self::CountTokens => {
                json_schema!({"allOf": [model, types.subschema_for::<MessagesFields>(), template, images]})
            }
        }
    }
}
