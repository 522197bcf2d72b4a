"""Padding, special tokens and weights of Hugging Face models, from tiny local checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import PINNED, get_run_directory, run_tiny_study
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hcl_bench import load_run
from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset
from hcl_bench.data.preprocessing.tokenization import TokenizingReader
from hcl_bench.errors import UserError
from hcl_bench.models.zoo import huggingface_model
from hcl_bench.storage.initial_weights import load_initial_weights

VOCABULARY = ["<unk>", "<pad>", "</s>", "good", "bad", "very", "film"]
TEXTS = ["good", "very very very bad film", "bad </s> film <pad>", "", "good film"]
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
FEED_FORWARD = {"intermediate_size": 8}
CONFIG_OPTIONS = {
    "llama": FEED_FORWARD | {"bos_token_id": None},
    "gpt2": {"bos_token_id": None},
    "bert": FEED_FORWARD,
    "roberta": FEED_FORWARD,
    "modernbert": FEED_FORWARD | {"bos_token_id": 0, "cls_token_id": 0, "sep_token_id": 2},
    "xlnet": {"d_inner": 8, "d_head": 4},
    "t5": {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 1},
}


def save_checkpoint(model_type, config_options, tokenizer_options, model_class="AutoModel"):
    """Save a random model and a word-level tokenizer in ./checkpoint, and return the model."""
    options = SIZES | {"vocab_size": len(VOCABULARY), "eos_token_id": 2}
    options |= CONFIG_OPTIONS[model_type] | config_options
    config = transformers.AutoConfig.for_model(model_type, **options)
    config.initializer_range = 0.5
    model = getattr(transformers, model_class).from_config(config)
    model.save_pretrained("checkpoint")
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if model_type == "t5":
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 2)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **{"unk_token": "<unk>", "eos_token": "</s>"} | tokenizer_options,
    ).save_pretrained("checkpoint")
    return model


def get_model_overrides():
    return "model=huggingface", f"model.arch='{Path('checkpoint').absolute()}'"


def load_checkpoint(*overrides):
    return load_initial_weights(load_settings(*get_model_overrides(), *overrides))


PAD, LEFT = {"pad_token": "<pad>"}, {"padding_side": "left"}
PADDING_CASES = {
    "pad_token_in_tokenizer_only": ("llama", {}, PAD),
    "pad_token_in_config_only": ("llama", {"pad_token_id": 1}, {}),
    "different_pad_tokens": ("llama", {"pad_token_id": 0}, PAD),
    "pad_token_without_embedding": ("llama", {}, {"pad_token": "[NEW]"}),
    "eos_token_list": ("llama", {"eos_token_id": [0, 2]}, {}),
    "no_pad_or_eos_token": ("gpt2", {"eos_token_id": None}, {"eos_token": None}),
    "left_padding_with_absolute_positions": ("gpt2", {}, LEFT),
    "left_padding_with_cls_pooling": ("bert", {}, PAD | LEFT),
    "last_position_pooling": ("xlnet", {"pad_token_id": 1}, PAD),
    "eos_token_in_text": ("t5", {"pad_token_id": 1}, PAD),
}


@pytest.mark.parametrize("case", PADDING_CASES)
def test_logits_are_equal_alone_and_in_a_batch(case):
    save_checkpoint(*PADDING_CASES[case])
    initial_weights = load_checkpoint()
    model = huggingface_model("checkpoint", 3, **initial_weights.arguments).eval()
    initial_weights.load_into(model)
    read_batch = TokenizingReader(TEXTS, initial_weights.spec)
    single_logits = torch.cat([model(**read_batch([row])).logits for row in range(len(TEXTS))])
    batch_logits = model(**read_batch(range(len(TEXTS)))).logits
    torch.testing.assert_close(batch_logits, single_logits, atol=1e-4, rtol=0)
    assert (single_logits[0] - single_logits[1]).abs().max() > 1e-3


@pytest.mark.slow
def test_loaded_decoder_run_ignores_padding():
    save_checkpoint("llama", {"pad_token_id": 0}, PAD | LEFT)
    lines = [f"{'very ' * (n % 7)}{VOCABULARY[3 + n % 2]} {n},{n % 2}" for n in range(40)]
    Path("posts.csv").write_text("\n".join(["text,mood", *lines]))
    data = ("dataset=custom", "dataset.path=posts.csv", "dataset.label_column=mood")
    (result,) = run_tiny_study(*PINNED, *get_model_overrides(), *data, "variants=[baseline]")
    model = load_run(get_run_directory(result))
    single_logits = torch.cat([model.logits([text]) for text in TEXTS])
    torch.testing.assert_close(model.logits(TEXTS), single_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "checkpoint", [("gpt2", {}, {}), ("roberta", {"pad_token_id": 0}, PAD)], ids=["eos", "encoder"]
)
def test_pad_token_id_is_not_overridden_where_padding_is_already_ignored(checkpoint):
    save_checkpoint(*checkpoint)
    assert load_checkpoint().arguments == {}


def test_pad_token_id_that_contradicts_the_tokenizer_is_rejected():
    save_checkpoint("llama", {}, PAD)
    with pytest.raises(UserError, match=r"model\.pad_token_id is 0, but must be 1"):
        load_checkpoint("+model.pad_token_id=0")


def test_max_tokens_is_limited_by_the_position_embeddings():
    save_checkpoint("gpt2", {"n_positions": 4}, {})
    assert load_checkpoint().spec.max_tokens == 4


@pytest.mark.parametrize(
    "model_class", ["AutoModelForMaskedLM", "AutoModelForSequenceClassification"]
)
def test_all_weights_except_the_output_layer_are_loaded(model_class):
    stored = save_checkpoint("modernbert", {"pad_token_id": 1}, PAD, model_class).state_dict()
    weights = load_checkpoint().weights
    assert weights.keys() == {key for key in stored if key.startswith(("model.", "head."))}
    assert torch.equal(weights["head.dense.weight"], stored["head.dense.weight"])


def test_option_that_resizes_pretrained_weights_is_rejected():
    save_checkpoint("bert", {}, PAD)
    with pytest.raises(UserError, match=r"model\.intermediate_size=4: .* another shape"):
        load_checkpoint("+model.intermediate_size=4")


@pytest.mark.parametrize(
    ("options", "text", "is_changed"),
    [(PAD, "plain", False), (PAD, PAD["pad_token"], True), (PAD | LEFT, "plain", True)],
)
def test_fingerprint_changes_only_with_tokenization(options, text, is_changed):
    save_checkpoint("bert", {}, options)
    np.savez("set.npz", x=[f"{text} {n}" for n in range(20)], y=np.arange(20) % 2)
    settings = load_settings("dataset=custom", "dataset.path=set.npz")
    with_tokenizer, without_tokenizer = (
        load_dataset(settings, spec).compute_training_fingerprint(())
        for spec in (load_checkpoint().spec, None)
    )
    assert (with_tokenizer != without_tokenizer) == is_changed
