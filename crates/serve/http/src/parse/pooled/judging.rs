//! A query and a document as one prompt, for a reranker that is a decoder.

use serde_json::json;

use super::cutter::{Cutter, Tokenised};
use super::fields::TruncationSide;
use super::list::InputList;
use crate::parse::render;
use crate::text::{MARK_BYTES, Template};
use crate::{ApiError, Text};

/// The format that Qwen3-Reranker was trained on, which its chat template does not have.
const QWEN_START: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n";
const QWEN_END: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const QWEN_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

pub struct PairPrompt {
    /// Marked.
    instruction: Option<String>,
    /// The model's next token is its verdict.
    opens_answer: bool,
}

pub fn pair_template(text: &Text) -> Option<&Template> {
    text.template_for(false).ok().filter(|template| template.capabilities.shows_pairs)
}

impl PairPrompt {
    /// `own` is the request's instruction, and `usual` is the model's.
    pub fn new(cutter: &Cutter, own: Option<String>, usual: &str, opens_answer: bool) -> Result<Self, ApiError> {
        if pair_template(cutter.text).is_none() && cutter.text.tokenizer.id("<|im_start|>").is_none() {
            return Err(ApiError::bad_request(
                "this reranker has no chat template with the roles `query` and `document`; start with --chat-template",
            ));
        }
        let own = own.map(|own| quoted(cutter, own, "instruction")).transpose()?;
        let is_own = own.is_some();
        let prompt = Self { instruction: own.or_else(|| (!usual.is_empty()).then(|| usual.to_owned())), opens_answer };
        let without = Self { instruction: Some("?".into()), opens_answer };
        if is_own && prompt.write(cutter, "instruction", "a", "b")? == without.write(cutter, "instruction", "a", "b")? {
            return Err(ApiError::field("instruction", "has no place in this model's template; leave it out"));
        }
        Ok(prompt)
    }

    pub fn heap_bytes(&self) -> usize {
        self.instruction.as_ref().map_or(0, String::capacity)
    }

    /// A prompt that is too long loses tokens of its document alone, since the verdict follows the template's end.
    pub fn tokenise(
        &self,
        cutter: &Cutter,
        pair: [(&InputList, usize); 2],
        body: &[u8],
    ) -> Result<Tokenised, ApiError> {
        let [query, document] = pair.map(|(list, index)| {
            quoted(cutter, shortened(cutter, list, index, list.text(index, body)?)?, &list.label(index))
        });
        let (query, (list, index), most) = (query?, pair[1], cutter.truncation.tokens_max);
        let input = format!("`{}` with its query", list.label(index));
        let encode = |document: &str, enough| {
            cutter.limits.check_portion(&input, self.heap_bytes() + query.len() + document.len())?;
            let (prompt, gap) =
                render::resolve(list.name, self.write(cutter, list.name, &query, document)?, cutter.text)?;
            cutter.encode(&prompt, Some(gap), [enough, usize::MAX], || list.label(index))
        };
        let mut ids = encode(&document?, most + 1)?;
        if ids.len() > most {
            cutter.allow_cut(&input)?;
            let [one, other] = [encode("a", usize::MAX)?, encode("b", usize::MAX)?];
            let start = one.iter().zip(&other).take_while(|(one, other)| one == other).count();
            let end = one[start..].iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
            if start + end >= most {
                let complaint = format!("has no room in {most} tokens beside its query; send `max_tokens_per_query`");
                return Err(ApiError::field(&list.label(index), complaint));
            }
            if cutter.truncation.side == TruncationSide::Left {
                ids.drain(start..start + ids.len() - most);
            } else {
                ids.splice(most - end.., one[one.len() - end..].iter().copied());
            }
        }
        Ok(Tokenised { ids, ..Tokenised::default() })
    }

    fn write(&self, cutter: &Cutter, name: &'static str, query: &str, document: &str) -> Result<String, ApiError> {
        let instruction = self.instruction.as_deref();
        let Some(template) = pair_template(cutter.text) else {
            let task = instruction.unwrap_or(QWEN_INSTRUCTION);
            return Ok(format!("{QWEN_START}<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}{QWEN_END}"));
        };
        // sentence-transformers gives the instruction as a system message, and vLLM as a variable.
        let mut variables = cutter.text.template_defaults.clone();
        variables.insert("messages".into(), template.capabilities.pair_messages(instruction, query, document));
        variables.insert("add_generation_prompt".into(), self.opens_answer.into());
        variables.extend(instruction.map(|text| ("instruction".into(), json!(text))));
        let rendered = template.render(&variables, cutter.limits.portion_bytes() + cutter.limits.prompt_bytes());
        rendered.map_err(|error| render::refusal(name, error, cutter.limits))
    }
}

/// The text of as many tokens as its list allows.
fn shortened(cutter: &Cutter, list: &InputList, index: usize, written: String) -> Result<String, ApiError> {
    if list.tokens_max == usize::MAX {
        return Ok(written);
    }
    let ids = cutter.encode(&written, None, [list.tokens_max + 1; 2], || list.label(index))?;
    if ids.len() <= list.tokens_max {
        return Ok(written);
    }
    let spellings = &cutter.text.spellings;
    let bytes = Vec::from_iter(ids[..list.tokens_max].iter().flat_map(|&id| spellings.bytes(id)).copied());
    let bytes = bytes.strip_prefix(b" ").filter(|_| spellings.strips_first_space).unwrap_or(&bytes);
    Ok(bytes.utf8_chunks().map(|chunk| chunk.valid()).collect())
}

/// With marks that keep its control tokens text.
fn quoted(cutter: &Cutter, mut written: String, label: &str) -> Result<String, ApiError> {
    let control = &cutter.text.control;
    control.mark_ends(&mut written);
    let marked_bytes = written.len() + MARK_BYTES * control.places(&written).count();
    cutter.limits.check_portion(format_args!("`{label}`"), marked_bytes)?;
    control.mark(&mut written);
    Ok(written)
}
