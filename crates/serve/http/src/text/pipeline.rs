//! A tokenizer as transformers builds it: `tokenizer.json`, amended by `tokenizer_config.json`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use super::Tokenizer;
use super::unigram::PieceScores;
use crate::Object;

/// In the order in which transformers gives them ids, if they have none.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// `tokenizer.json`, less its truncation and padding, which are left over from training.
#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
    added_tokens: Option<Vec<AddedToken>>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
}

/// `settings` is `tokenizer_config.json`, and `model_type` is from `config.json`.
pub fn build(json: &str, settings: &Object, model_type: Option<&str>) -> tokenizers::Result<Tokenizer> {
    tokenizers::parallelism::set_parallelism(false);
    let mut file: File = serde_json::from_str(json)?;
    // The general parser builds the model as a JSON tree twice over, so the usual kind is read directly.
    let (mut model, unigram) = match serde_json::from_str::<BPE>(file.model.get()) {
        Ok(bpe) => (ModelWrapper::BPE(bpe), None),
        Err(_) => match PieceScores::read(file.model.get()) {
            Some((vocabulary, scores)) => (vocabulary, Some(scores)),
            None => (serde_json::from_str(file.model.get())?, None),
        },
    };
    model.resize_cache(0);
    // Other families name this class too, as do byte-level tokenizers, and transformers leaves their files alone.
    let class = settings.get("tokenizer_class").and_then(Value::as_str).map(|class| class.trim_end_matches("Fast"));
    if let (Some(class @ ("LlamaTokenizer" | "CodeLlamaTokenizer")), Some("llama")) = (class, model_type)
        && model.token_to_id("▁").is_some()
    {
        space_like_llama(&mut file, class, settings)?;
    }
    match (class, model_type) {
        (Some("XLMRobertaTokenizer"), _) | (None, Some("xlm-roberta")) => space_like_xlm_roberta(&mut file, settings),
        (Some("BertTokenizer" | "DistilBertTokenizer" | "MPNetTokenizer"), _) | (None, Some("bert" | "mpnet")) => {
            normalise_like_bert(&mut file, settings);
        }
        _ => {}
    }
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_normalizer(file.normalizer)?;
    tokenizer.with_pre_tokenizer(file.pre_tokenizer);
    tokenizer.with_post_processor(file.post_processor);
    tokenizer.with_decoder(file.decoder);

    let mut added = file.added_tokens.unwrap_or_default();
    let listed = settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let listed = listed.filter_map(|(id, token)| Some((id.parse::<u32>().ok()?, added_token(token, false)?)));
    added.extend(BTreeMap::from_iter(listed).into_values());
    for token in special_tokens(settings).filter_map(|token| added_token(token, true)) {
        if !added.iter().any(|known| known.content == token.content) {
            added.push(token);
        }
    }
    tokenizer.add_tokens(added)?;
    let inputs = settings.get("model_input_names").and_then(Value::as_array);
    let has_types = inputs.is_none_or(|names| names.iter().any(|name| name == "token_type_ids"));
    Ok(Tokenizer::new(tokenizer, unigram, has_types))
}

/// Llama 2's file puts a space before the text after every special token, and even before a space. Its settings say
/// where the model had one in training.
fn space_like_llama(file: &mut File, class: &str, settings: &Object) -> serde_json::Result<()> {
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    let scheme = match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) if class == "LlamaTokenizer" => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    file.normalizer = None;
    file.pre_tokenizer = Some(Metaspace::new('▁', scheme, false).into());
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(scheme != PrependScheme::Never), "stop": 0},
    ]});
    file.decoder = Some(serde_json::from_value(decoder)?);
    Ok(())
}

/// Some of its files make a token of a space at a text's end, which SentencePiece does not.
fn space_like_xlm_roberta(file: &mut File, settings: &Object) {
    if let Some(NormalizerWrapper::Sequence(steps)) = &file.normalizer {
        file.normalizer = steps.as_ref().iter().find(|step| matches!(step, NormalizerWrapper::Precompiled(_))).cloned();
    }
    let has_prefix = settings.get("add_prefix_space") != Some(&Value::Bool(false));
    let metaspace = Metaspace::new('▁', if has_prefix { PrependScheme::Always } else { PrependScheme::Never }, true);
    file.pre_tokenizer = Some(Sequence::new(vec![WhitespaceSplit.into(), metaspace.into()]).into());
}

/// Where the settings and the file disagree, the settings win.
fn normalise_like_bert(file: &mut File, settings: &Object) {
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    if let Some(NormalizerWrapper::BertNormalizer(bert)) = &mut file.normalizer {
        bert.lowercase = flag("do_lower_case").unwrap_or(bert.lowercase);
        bert.handle_chinese_chars = flag("tokenize_chinese_chars").unwrap_or(bert.handle_chinese_chars);
        bert.strip_accents = flag("strip_accents").or(bert.strip_accents);
    }
}

fn special_tokens(settings: &Object) -> impl Iterator<Item = &Value> {
    let named = NAMED_TOKENS.iter().filter_map(|name| settings.get(*name));
    let others = settings.iter().filter(|(name, _)| name.ends_with("_token")).map(|(_, token)| token);
    let groups = ["extra_special_tokens", "additional_special_tokens"].iter().filter_map(|name| settings.get(*name));
    let grouped = groups.flat_map(|group| {
        group.as_array().into_iter().flatten().chain(group.as_object().into_iter().flat_map(Object::values))
    });
    named.chain(others).chain(grouped)
}

/// A string, or an object with `content` and any of the flags.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| token[name] == true;
    let special = is_special || flag("special");
    let content = token.get("content").unwrap_or(token).as_str()?;
    let added = AddedToken::from(content, special).normalized(token["normalized"].as_bool().unwrap_or(!special));
    Some(added.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Llama 2's file in small, where `<s>` is 0 and `▁a` is 3.
    fn llama(settings: Value, model_type: &str) -> Tokenizer {
        let file = json!({
            "added_tokens": [{"content": "<s>", "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false}],
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
            "model": {"type": "BPE", "vocab": {"<s>": 0, "▁": 1, "a": 2, "▁a": 3, "<t>": 4}, "merges": ["▁ a"]},
        });
        build(&file.to_string(), settings.as_object().unwrap(), Some(model_type)).unwrap()
    }

    fn ids(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
        tokenizer.encode(text, false, usize::MAX).unwrap()
    }

    #[test]
    fn llamas_settings_decide_where_a_space_is_added() {
        let class = "LlamaTokenizerFast";
        let cases: [(_, _, &[u32]); 6] = [
            (json!({"tokenizer_class": class}), "llama", &[3, 0, 2, 0, 3]),
            (json!({"tokenizer_class": class, "legacy": true}), "llama", &[3, 0, 3, 0, 3]),
            (json!({"tokenizer_class": class, "add_prefix_space": false}), "llama", &[2, 0, 2, 0, 3]),
            (json!({"tokenizer_class": class}), "mistral", &[3, 0, 3, 0, 1, 3]),
            (json!({"tokenizer_class": "CodeLlamaTokenizer", "legacy": true}), "llama", &[3, 0, 2, 0, 3]),
            (json!({}), "llama", &[3, 0, 3, 0, 1, 3]),
        ];
        for (settings, model_type, expected) in cases {
            assert_eq!(ids(&llama(settings.clone(), model_type), "a<s>a<s> a"), expected, "{settings}");
        }
    }

    #[test]
    fn an_encoders_class_and_settings_amend_its_file() {
        let read = |file: &Value, settings: Value, model_type| {
            ids(&build(&file.to_string(), settings.as_object().unwrap(), Some(model_type)).unwrap(), "A a ")
        };
        let pieces = json!({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
            "model": {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0], ["▁", -1], ["▁a", -1], ["▁A", -1]]}});
        assert_eq!(read(&pieces, json!({}), "bert"), [3, 2, 1]);
        assert_eq!(read(&pieces, json!({}), "xlm-roberta"), [3, 2]);
        let words = json!({"pre_tokenizer": {"type": "BertPreTokenizer"},
            "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
            "model": {"type": "WordLevel", "unk_token": "a", "vocab": {"a": 0, "A": 1}}});
        assert_eq!(read(&words, json!({}), "bert"), [0, 0]);
        assert_eq!(read(&words, json!({"do_lower_case": false}), "bert"), [1, 0]);
    }

    #[test]
    fn tokens_that_only_the_settings_list_are_added_in_order() {
        let listed = json!({"10": {"content": "<w>", "normalized": false}, "5": {"content": "<u>", "special": true},
            "6": {"content": "<v>", "special": true}, "0": {"content": "<s>", "special": true, "rstrip": true}});
        let settings = json!({"additional_special_tokens": ["<y>"], "added_tokens_decoder": listed,
            "pad_token": "<x>", "eos_token": {"content": "<t>"}, "add_bos_token": true});
        let tokenizer = llama(settings, "mistral");
        assert_eq!(ids(&tokenizer, "<s> <t><u><v><w><x><y>"), [0, 4, 5, 6, 7, 8, 9]);
        let is_special = |token| tokenizer.inner.get_added_vocabulary().is_special_token(token);
        assert_eq!(["<t>", "<u>", "<w>", "<y>"].map(is_special), [true, true, false, true]);
    }
}
