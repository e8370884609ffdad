//! From the body of a request to a model that pools, to a [`PoolWork`].
//!
//! `fields` are checked at once, and each `list` of inputs is only located. The `job` then tokenises them one by one:
//! `cutter` fits texts and pairs to the model, and `judging` writes the prompt of a reranker that is a decoder.

mod cutter;
mod fields;
mod job;
mod judging;
mod list;

use plimsoll_recipe::{PooledOutput, Recipe, ScoreActivation};

use self::cutter::{Cutter, Truncation};
pub use self::fields::{CutFields, InputFields, PairFields, RerankFields, ScoreFields, VectorFields};
use self::fields::{EmbedDtype, EncodingFormat, Endianness, PairTexts};
use self::job::{InputSources, PendingInputs};
pub use self::job::{PairScoring, PoolShape, PoolWork, Ranking, VectorPacking};
use self::judging::{PairPrompt, pair_template};
use self::list::InputList;
use super::body::Body;
use super::chat::ChatFields;
use super::field::{Name, count};
use super::options::UNSUPPORTED;
use super::render::WrittenPrompt;
use super::{ReplyTerms, open_for_model, render};
use crate::budget::POOLED_INPUTS;
use crate::text::TokenFrame;
use crate::{ApiError, ModelConfig, Text};

/// The names under which sentence-transformers looks for the prompt of a query, and for that of a document.
const ROLE_PROMPTS: [&[&str]; 2] = [&["query"], &["document", "passage", "corpus"]];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PoolRoute {
    Embed,
    Rerank,
    Score,
    Classify,
}

/// What every route's fields are read with.
struct PoolReader<'a> {
    bytes: &'a [u8],
    body: Body<'a>,
    fields: CutFields,
    cutter: Cutter<'a>,
    recipe: &'a Recipe,
    config: &'a ModelConfig,
    width: usize,
}

/// For a request that this model does not serve. `lack` continues "this model".
pub fn other_service(text: &Text, lack: &str) -> ApiError {
    ApiError::bad_request(format_args!("this model {lack}; it {}", text.service()))
}

impl PoolWork {
    pub fn read(route: PoolRoute, bytes: &[u8], text: &Text, config: &ModelConfig) -> Result<Self, ApiError> {
        let lack = match route {
            PoolRoute::Embed => "gives no embeddings",
            PoolRoute::Rerank | PoolRoute::Score => "scores no pairs",
            PoolRoute::Classify => "has no classes",
        };
        let (limits, unserved) = (&config.limits, || other_service(text, lack));
        let (recipe, width) = text.recipe.as_ref().zip(limits.pooled_width).ok_or_else(unserved)?;
        let body = open_for_model(bytes, config)?;
        body.refuse(&["chat_template"], UNSUPPORTED)?;
        if body.raw("normalize").is_some() {
            return Err(ApiError::field("normalize", "is not supported; send `use_activation`"));
        }
        let fields: CutFields = body.read()?;
        let cutter = Cutter { text, limits, truncation: Truncation::new(&fields, limits)? };
        let reader = PoolReader { bytes, body, fields, cutter, recipe, config, width };
        match (route, &recipe.output) {
            (PoolRoute::Embed, &PooledOutput::Embedding { normalised, dimensions }) => {
                reader.inputs(reader.vectors(normalised, dimensions)?)
            }
            (PoolRoute::Classify, &PooledOutput::Classes { activation, .. }) => {
                reader.inputs(PoolShape::Classes(reader.activation(activation)))
            }
            (PoolRoute::Embed | PoolRoute::Classify, _) => Err(unserved()),
            (_, PooledOutput::Classes { .. }) if width > 1 => Err(unserved()),
            (PoolRoute::Rerank, _) => reader.rerank(),
            (PoolRoute::Score, _) => reader.score(),
        }
    }
}

impl PoolReader<'_> {
    fn vectors(&self, normalised: bool, usual: Option<usize>) -> Result<PoolShape, ApiError> {
        let fields: VectorFields = self.body.read()?;
        let asked = count("dimensions", fields.dimensions, 1, self.width)?.map(|count| count as usize);
        let is_big_endian = match fields.endianness {
            None | Some(Endianness::Native) => cfg!(target_endian = "big"),
            Some(order) => matches!(order, Endianness::Big),
        };
        let packing = VectorPacking { dtype: fields.embed_dtype.unwrap_or_default(), is_big_endian };
        let is_packed = fields.encoding_format == Some(EncodingFormat::Base64);
        if !is_packed && packing.dtype != EmbedDtype::Float32 {
            return Err(ApiError::field("embed_dtype", "needs `encoding_format` to be \"base64\""));
        }
        Ok(PoolShape::Vectors {
            dimensions: self.dimensions(asked.or(usual)),
            normalised: self.fields.use_activation.unwrap_or(normalised),
            packing: is_packed.then_some(packing),
        })
    }

    fn inputs(&self, shape: PoolShape) -> Result<PoolWork, ApiError> {
        let input = self.body.read::<InputFields>()?.input.map(|input| input.json);
        match (input, self.body.raw("messages")) {
            (None, None) => return Err(ApiError::field("input", "or `messages` is required")),
            (Some(_), Some(_)) => return Err(ApiError::field("input", "cannot go with `messages`; send one of them")),
            (None, Some(_)) => return self.conversation(shape),
            (Some(_), None) => {}
        }
        let mut list = InputList::new("input", input, self.bytes, self.cutter.limits)?;
        if self.fields.prompt_name.is_some() && list.ids(0, self.bytes).is_some() {
            return Err(ApiError::field("prompt_name", "goes only with texts, and `input` has token ids"));
        }
        list.prompt = self.prompt(self.fields.prompt_name.as_deref(), &[])?;
        Ok(self.job(shape, self.apart(vec![list])?))
    }

    fn conversation(&self, shape: PoolShape) -> Result<PoolWork, ApiError> {
        let Cutter { text, limits, .. } = self.cutter;
        limits.check_portion("a request with `messages`", self.bytes.len())?;
        self.body.refuse(&["prompt_name"], "goes only with `input`")?;
        let mut chat = self.body.read::<ChatFields>()?.conversation(&self.body, &mut ReplyTerms::default())?;
        chat.add_generation_prompt.get_or_insert(false);
        let WrittenPrompt { prompt, reading, .. } = render::written(chat, &self.body, text, self.config, &mut None)?;
        let (frame, label) = (self.frame(false, reading.add_special_tokens)?, || "messages".to_owned());
        let input = self.cutter.single(&frame, (&prompt, reading.gap), usize::MAX, label)?;
        job::check(&input, limits, "messages")?;
        let mut job = PoolWork::new(shape, None);
        job::push(&mut job.request, &input);
        Ok(job)
    }

    fn rerank(self) -> Result<PoolWork, ApiError> {
        let fields: RerankFields = self.body.read()?;
        let query = InputList::new("query", fields.query.map(|query| query.json), self.bytes, self.cutter.limits)?;
        if query.len() > 1 {
            return Err(ApiError::field("query", "must be one text; /v1/score takes several"));
        }
        let top = count("top_n", fields.top_n, 0, usize::MAX)?.filter(|&top| top > 0);
        let with_documents = fields.return_documents != Some(false);
        let ranking = Ranking { top: top.map_or(usize::MAX, |top| top as usize), with_documents };
        let documents = self.one_of([("documents", fields.documents)])?;
        self.pairs([query, documents], Some(ranking))
    }

    fn score(self) -> Result<PoolWork, ApiError> {
        let ScoreFields { queries, text_1, data_1, documents, items, text_2, data_2 } = self.body.read()?;
        let first = self.one_of([("queries", queries), ("text_1", text_1), ("data_1", data_1)])?;
        let second =
            self.one_of([("documents", documents), ("items", items), ("text_2", text_2), ("data_2", data_2)])?;
        if ![1, second.len()].contains(&first.len()) {
            let (name, count) = (second.name, second.len());
            let complaint = format!("must have one text, or one for each of the {count} in `{name}`");
            return Err(ApiError::field(first.name, complaint));
        }
        self.pairs([first, second], None)
    }

    fn pairs(mut self, mut lists: [InputList; 2], ranking: Option<Ranking>) -> Result<PoolWork, ApiError> {
        self.body.refuse(&["chat_template_kwargs"], UNSUPPORTED)?;
        let PairFields { instruction, max_tokens_per_query, max_tokens_per_doc } = self.body.read()?;
        let caps = [("max_tokens_per_query", max_tokens_per_query), ("max_tokens_per_doc", max_tokens_per_doc)];
        for (list, (name, tokens)) in lists.iter_mut().zip(caps) {
            let tokens = count(name, tokens, 0, usize::MAX)?.filter(|&tokens| tokens > 0);
            list.tokens_max = tokens.map_or(usize::MAX, |tokens| tokens as usize);
        }
        // Cohere's clients have no other way to ask for a cut, and send more tokens than most models take.
        self.cutter.truncation.is_allowed |= lists[1].tokens_max < usize::MAX;
        let (output, named) = (&self.recipe.output, self.fields.prompt_name.as_deref());
        let (instruction, is_verdict) =
            (instruction.filter(|text| !text.is_empty()), matches!(output, PooledOutput::Verdict { .. }));
        let (scoring, sources) = match *output {
            PooledOutput::Classes { activation, .. } | PooledOutput::Verdict { activation }
                if is_verdict || pair_template(self.cutter.text).is_some() =>
            {
                let prompt = PairPrompt::new(&self.cutter, instruction, &self.prompt(named, &[])?, is_verdict)?;
                (PairScoring::Logit(self.activation(activation)), InputSources::Prompted { lists, prompt })
            }
            _ if instruction.is_some() => {
                return Err(ApiError::field("instruction", "is only for a reranker with a template; leave it out"));
            }
            PooledOutput::Classes { activation, .. } | PooledOutput::Verdict { activation } => {
                lists[0].prompt = self.prompt(named, &[])?;
                let frame = self.frame(true, self.fields.add_special_tokens != Some(false))?;
                (PairScoring::Logit(self.activation(activation)), InputSources::Paired { lists, frame, query: None })
            }
            PooledOutput::Embedding { dimensions, .. } => {
                if lists[0].len() + lists[1].len() > POOLED_INPUTS + 1 {
                    let complaint = format!("and `{}` have over {POOLED_INPUTS} texts; send fewer", lists[1].name);
                    return Err(ApiError::field(lists[0].name, complaint));
                }
                lists[0].prompt = self.prompt(named, ROLE_PROMPTS[0])?;
                lists[1].prompt = self.prompt(None, ROLE_PROMPTS[1])?;
                let scoring = PairScoring::Cosine { queries: lists[0].len(), dimensions: self.dimensions(dimensions) };
                (scoring, self.apart(lists.into())?)
            }
        };
        Ok(self.job(PoolShape::Scores(scoring, ranking), sources))
    }

    /// The list in the only one of these fields that the request has.
    fn one_of<const N: usize>(&self, fields: [(Name, PairTexts); N]) -> Result<InputList, ApiError> {
        let mut given = fields.iter().filter_map(|(name, texts)| Some((*name, texts.as_ref()?.json)));
        let (name, json) = given.next().unzip();
        let name = name.unwrap_or(fields[0].0);
        match given.next() {
            Some((other, _)) => Err(ApiError::field(other, format_args!("cannot go with `{name}`; send one of them"))),
            None => InputList::new(name, json, self.bytes, self.cutter.limits),
        }
    }

    /// The prompt that the request names, or else the first of `roles` that the model has, or else its default.
    fn prompt(&self, named: Option<&str>, roles: &[&str]) -> Result<String, ApiError> {
        let Recipe { prompts, default_prompt, .. } = self.recipe;
        let role = roles.iter().copied().find(|&role| prompts.get(role).is_some_and(|prompt| !prompt.is_empty()));
        let Some(name) = named.or(role).or(default_prompt.as_deref()) else { return Ok(String::new()) };
        prompts.get(name).cloned().ok_or_else(|| {
            let names = Vec::from_iter(prompts.keys());
            ApiError::field("prompt_name", format_args!("must be one of this model's, {names:?}, not {name:?}"))
        })
    }

    fn apart(&self, lists: Vec<InputList>) -> Result<InputSources, ApiError> {
        let frame = self.frame(false, self.fields.add_special_tokens != Some(false))?;
        let skipped = |list: &InputList| match &*list.prompt {
            prompt if prompt.is_empty() || self.recipe.pools_prompt => Ok(0),
            prompt => self.cutter.prompt_tokens(&frame, prompt),
        };
        let skipped = lists.iter().map(skipped).collect::<Result<_, _>>()?;
        Ok(InputSources::Apart { lists, frame, skipped })
    }

    fn frame(&self, is_pair: bool, add_special_tokens: bool) -> Result<TokenFrame, ApiError> {
        let frame = self.cutter.text.tokenizer.frame(is_pair, add_special_tokens);
        frame.map_err(|error| ApiError::bad_request(format_args!("the input {error}")))
    }

    fn dimensions(&self, asked: Option<usize>) -> usize {
        asked.map_or(self.width, |dimensions| dimensions.min(self.width))
    }

    fn activation(&self, usual: ScoreActivation) -> ScoreActivation {
        if self.fields.use_activation == Some(false) { ScoreActivation::Identity } else { usual }
    }

    fn job(&self, shape: PoolShape, sources: InputSources) -> PoolWork {
        PoolWork::new(shape, Some(PendingInputs { sources, truncation: self.cutter.truncation }))
    }
}
