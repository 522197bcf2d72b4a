"""Tokenizing texts for Hugging Face models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from hcl_bench.data.lazy_samples import Rows
from hcl_bench.inputs import Inputs
from hcl_bench.settings.schema import InputSpec


@dataclass(frozen=True)
class TokenizingReader:
    """A batch reader that tokenizes `texts` and pads each batch to its longest text."""

    texts: list[str]
    spec: InputSpec

    def __call__(self, rows: Rows) -> Inputs:
        tokenizer = load_tokenizer(self.spec.tokenizer)
        batch = tokenizer(
            [self.texts[row] for row in rows],
            truncation=True,
            max_length=self.spec.max_tokens,
            split_special_tokens=True,  # "</s>" in a text is text
            return_special_tokens_mask=True,
        )
        special_masks = batch.pop("special_tokens_mask")
        eos_id, unknown_id = tokenizer.eos_token_id, tokenizer.unk_token_id
        for index, token_ids in enumerate(batch["input_ids"]):
            if not token_ids:  # a model needs at least one token to attend to
                for name, sequences in batch.items():
                    sequences[index] = [int(name == "attention_mask")]
                batch["input_ids"][index] = [tokenizer.pad_token_id]
            elif eos_id in token_ids and unknown_id is not None:
                # A vocabulary can still match a literal EOS, but T5 and BART need exactly one.
                batch["input_ids"][index] = [
                    unknown_id if token_id == eos_id and not is_special else token_id
                    for token_id, is_special in zip(token_ids, special_masks[index], strict=True)
                ]
        return dict(tokenizer.pad(batch, return_tensors="pt"))


def is_tokenization_changed(texts: Sequence[str], name: str) -> bool:
    """Return whether `texts` had other tokens in format 2, which used the tokenizer's defaults."""
    tokenizer = load_tokenizer(name)
    tokens = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    has_special_token = any(token in text for token in tokens for text in texts)
    return has_special_token or tokenizer.padding_side != tokenizer.default_padding_side


@cache
def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of model `name`, with padding that does not change a text's logits."""
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    config = AutoConfig.from_pretrained(name).get_text_config()
    # A pad token that was added to the tokenizer alone has no embedding.
    tokenizer.pad_token_id = next(
        token_id
        for token_id in (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
        if token_id is not None and token_id < getattr(config, "vocab_size", token_id + 1)
    )
    # Left padding, which is meant for generation, shifts absolute positions and the CLS token.
    # Only a model that classifies the last position (XLNet) needs it.
    tokenizer.default_padding_side = tokenizer.padding_side
    tokenizer.padding_side = "left" if getattr(config, "summary_type", None) == "last" else "right"
    return tokenizer
