"""Write the tiny checkpoints of tests/pooling, and what sentence-transformers makes of them in float32.

    python scripts/make_pooling.py [NAME...]

It needs torch, transformers 5 and sentence-transformers 6. The tests need only the files that it writes.
"""

import json
import shutil
import string
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from make_fixtures import FIXTURES, overlay, randomise
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

POOLING = FIXTURES.parent / "pooling"
HIDDEN, LONGEST = 32, 120
SPECIALS = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
TOKENS = [*SPECIALS.values(), "yes", "no", *string.ascii_lowercase, *(f"##{it}" for it in string.ascii_lowercase)]
QUERY = "how deep is she"
# The last has about a hundred tokens, which reach MPNet's farthest bucket and pass every window.
TEXTS = [
    "a",
    "The Hull sits low",
    "grain and coal weigh on the keel",
    "a loaded ship rides deeper in fresh water than in salt so the mark on her side has a line for each season and sea she meets",
]
PAIR_TEXTS = TEXTS[:3]
PAIR_TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}so"
SHAPE = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 8}
MODERN = {"num_hidden_layers": 3, "local_attention": 12, "cls_token_id": 0, "sep_token_id": 2}
LABELS = {"id2label": {0: "light", 1: "laden", 2: "sunk"}}


@dataclass
class Fixture:
    model_type: str
    kind: str = "AutoModel"
    config: dict[str, Any] = field(default_factory=dict)
    # Those after the transformer. With none, sentence-transformers' files are not written.
    modules: Callable[[], list[Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_cross_encoder: bool = False
    dtype: Any = torch.bfloat16
    respell: dict[str, Any] = field(default_factory=dict)
    is_old: bool = False


def all_fixtures() -> dict[str, Fixture]:
    def classifier(model_type: str, config: dict[str, Any], **others: Any) -> Fixture:
        return Fixture(model_type, "AutoModelForSequenceClassification", config, is_cross_encoder=True, **others)

    def mean() -> list[Any]:
        return [Pooling(HIDDEN, "mean"), Normalize()]

    identity, one = torch.nn.Identity(), {"num_labels": 1}
    prompts = {"prompts": {"query": "find this ", "passage": ""}, "default_prompt_name": "query"}
    older_modern = {"rope_parameters": None, "layer_types": None, "global_rope_theta": 900, "local_rope_theta": 50}
    gemma = {"use_bidirectional_attention": True, "sliding_window": 12, "query_pre_attn_scalar": 8}
    return {
        "bert": Fixture("bert", modules=mean, dtype=torch.float32),
        "bert-old": Fixture(
            "bert",
            "AutoModelForPreTraining",
            modules=lambda: [Pooling(HIDDEN, ("cls", "max")), Dense(2 * HIDDEN, 20)],
            dtype=torch.float16,
            is_old=True,
        ),
        "bert-reranker": classifier(
            "bert", one, respell={"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
        ),
        "xlm-roberta": Fixture(
            "xlm-roberta",
            "AutoModelForMaskedLM",
            {"type_vocab_size": 1},
            lambda: [Pooling(HIDDEN, ("weightedmean", "mean_sqrt_len_tokens"), include_prompt=False)],
            prompts,
        ),
        "roberta-classifier": classifier("roberta", {"type_vocab_size": 1, **LABELS}),
        "mpnet": Fixture("mpnet", modules=mean),
        "mpnet-reranker": classifier("mpnet", one),
        "modernbert": Fixture("modernbert", config=MODERN, modules=mean, respell=older_modern),
        "modernbert-reranker": classifier(
            "modernbert",
            MODERN | one | {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True, "attention_bias": True},
        ),
        "modernbert-dense-reranker": Fixture(
            "modernbert",
            config=MODERN,
            modules=lambda: [
                Pooling(HIDDEN, "cls"),
                Dense(HIDDEN, HIDDEN, False, torch.nn.GELU()),
                LayerNorm(HIDDEN),
                Dense(HIDDEN, 1, True, identity, module_output_name="scores"),
            ],
            settings={"activation_fn": identity},
            is_cross_encoder=True,
        ),
        "nomic": Fixture("nomic_bert", modules=mean, settings={"truncate_dim": 24}),
        "nomic-reranker": classifier("nomic_bert", one),
        "qwen3-embedding": Fixture(
            "qwen3",
            config=DECODER,
            modules=lambda: [Pooling(HIDDEN, "lasttoken"), Normalize()],
            respell={"architectures": ["Qwen3ForCausalLM"]},
        ),
        "qwen3-reranker": Fixture(
            "qwen3",
            "AutoModelForCausalLM",
            DECODER | {"tie_word_embeddings": True},
            lambda: [LogitScore(TOKENS.index("yes"), TOKENS.index("no"))],
            {"activation_fn": identity},
            is_cross_encoder=True,
        ),
        "llama-classifier": classifier("llama", DECODER | LABELS),
        "embeddinggemma": Fixture(
            "gemma3_text",
            config=DECODER | gemma | {"layer_types": ["sliding_attention", "full_attention"]},
            modules=lambda: [
                Pooling(HIDDEN, "mean"),
                Dense(HIDDEN, 48, False, identity),
                Dense(48, HIDDEN, False, identity),
                Normalize(),
            ],
        ),
    }


def save_json(path: Path, value: Any, indent: int | None = 1) -> None:
    path.write_text(json.dumps(value, indent=indent) + "\n")


def rounded(rows: Any) -> list[list[float]]:
    return [[round(value, 4) for value in row] for row in rows.reshape(len(rows), -1).tolist()]


def save_tokenizer(folder: Path, fixture: Fixture) -> None:
    """One token for each letter. It has no capitals, so `do_lower_case` shows."""
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.add_special_tokens(list(SPECIALS.values()))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    segments = ["token_type_ids"] if fixture.model_type in ("bert", "nomic_bert") else []
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": LONGEST,
        "model_input_names": ["input_ids", "attention_mask", *segments],
    }
    if fixture.kind == "AutoModelForCausalLM":
        settings["chat_template"] = PAIR_TEMPLATE
    save_json(folder / "tokenizer_config.json", settings | SPECIALS)


def save_recipe(folder: Path, fixture: Fixture, modules: list[Any]) -> None:
    for tensor in (tensor for module in modules for tensor in module.parameters()):
        spread = 1.2 * tensor.shape[-1] ** -0.5 if tensor.ndim == 2 else 0.3
        tensor.copy_((torch.randn_like(tensor) * spread + (tensor == 1)).bfloat16())
    task = "text-generation" if fixture.kind == "AutoModelForCausalLM" else "feature-extraction"
    whole = CrossEncoder if fixture.is_cross_encoder else SentenceTransformer
    model = whole(modules=[Transformer(str(folder), transformer_task=task), *modules], **fixture.settings)
    saved = folder / "saved"
    model.save(str(saved), create_model_card=False)
    for path in saved.iterdir():
        if path.is_dir() or path.name == "modules.json" or "sentence_" in path.name:
            path.rename(folder / path.name)
    shutil.rmtree(saved)


def make_old(folder: Path) -> None:
    """As the first releases of both libraries saved a model."""
    path = folder / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(128)[None]}, path, metadata={"format": "pt"})
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rsplit(".", 1)[1]
    save_json(folder / "modules.json", modules)
    switches = {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    save_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": HIDDEN} | switches)
    save_json(folder / "sentence_bert_config.json", {"max_seq_length": 110, "do_lower_case": True})
    (folder / "config_sentence_transformers.json").unlink()


def expectations(folder: Path, fixture: Fixture) -> dict[str, Any]:
    in_f32 = {"model_kwargs": {"dtype": torch.float32}}
    if not fixture.is_cross_encoder:
        # Plimsoll normalises after it cuts, which sentence-transformers does only if asked.
        is_cut = "truncate_dim" in fixture.settings
        vectors = SentenceTransformer(str(folder), **in_f32).encode(TEXTS, batch_size=1, normalize_embeddings=is_cut)
        return {"texts": TEXTS, "embeddings": rounded(vectors)}
    if "id2label" in fixture.config:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
        logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
        return {"texts": TEXTS, "probs": rounded(logits.softmax(-1))}
    scores = CrossEncoder(str(folder), **in_f32).predict([(QUERY, text) for text in PAIR_TEXTS], batch_size=1)
    return {"query": QUERY, "texts": PAIR_TEXTS, "scores": rounded(scores)}


def write(name: str, fixture: Fixture) -> None:
    folder = POOLING / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(sum(name.encode()))
    config = transformers.AutoConfig.for_model(fixture.model_type, **SHAPE | fixture.config)
    model = getattr(transformers, fixture.kind).from_config(config)
    randomise(model)
    model.to(fixture.dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    saved = json.loads((folder / "config.json").read_text())
    overlay(saved, fixture.respell)
    save_json(folder / "config.json", saved)
    save_tokenizer(folder, fixture)
    if fixture.modules:
        save_recipe(folder, fixture, fixture.modules())
    if fixture.is_old:
        make_old(folder)
    save_json(folder / "expected.json", expectations(folder, fixture), None)


def write_converted() -> None:
    """The last hidden state of some of the models that generate, for their own prompts."""
    states = {}
    for name in ["gemma3_text", "gpt_oss", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3_moe"]:
        prompt = json.loads((FIXTURES / name / "expected.json").read_text())["prompt"]
        model = transformers.AutoModelForCausalLM.from_pretrained(
            FIXTURES / name, dtype=torch.float32, experts_implementation="eager"
        )
        states[name] = rounded(model.model(torch.tensor([prompt])).last_hidden_state[:, -1])[0]
    save_json(POOLING / "converted.json", states, None)


def main(names: list[str]) -> None:
    fixtures = all_fixtures()
    with torch.no_grad():
        for name in names or fixtures:
            write(name, fixtures[name])
        write_converted()


if __name__ == "__main__":
    main(sys.argv[1:])
