"""Layer discovery in torchvision, timm and Hugging Face models."""

import pytest
import timm
import torch
import torchvision
from support import make_tiny_bert
from torch import nn

from hcl_bench.errors import UserError
from hcl_bench.heads.layer_discovery import find_hidden_layers
from hcl_bench.heads.tracing import Trace


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("vit_b_32", [f"encoder.layers.encoder_layer_{n}" for n in (0, 2, 3, 5, 6, 8, 9)]),
        ("regnet_y_400mf", ["stem", *(f"trunk_output.block{n}" for n in (1, 2, 3))]),
        ("timm convnext_atto", ["stages.0", "stages.1", "stages.2"]),
        ("timm swin_tiny_patch4_window7_224", ["layers.0", "layers.1", "layers.2"]),
    ],
)
def test_discovery_selects_blocks_or_stages(arch, expected):
    build = timm.create_model if " " in arch else torchvision.models.get_model
    # RegNet computes its widths with tensors, which needs real values.
    with torch.device("cpu" if arch.startswith("regnet") else "meta"):
        model, example = build(arch.split()[-1]), torch.zeros(1, 3, 224, 224)
    assert find_hidden_layers(Trace(model, example))[:-1] == expected


def test_discovery_finds_bert_blocks():
    trace = Trace(make_tiny_bert(), {"input_ids": torch.ones(1, 5, dtype=torch.int64)})
    blocks = [f"bert.encoder.layer.{n}" for n in range(3)]
    assert find_hidden_layers(trace) == ["bert.embeddings", *blocks, "dropout"]


def test_discovery_rejects_layers_that_do_not_span_the_network():
    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block, self.output = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            x = self.stem(x)
            for _ in range(6):
                x = self.block(x)
            return self.output(x)

    with pytest.raises(UserError, match=r"\(stem\) do not span .* from stem, output"):
        find_hidden_layers(Trace(Looped(), torch.zeros(1, 4)))
