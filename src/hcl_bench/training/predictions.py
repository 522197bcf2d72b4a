"""Per-sample predictions and losses of each network output on a split."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hcl_bench.heads.network import HeadedNetwork
from hcl_bench.heads.tracing import use_eval_mode
from hcl_bench.inputs import call_model
from hcl_bench.training.metrics import compute_score
from hcl_bench.training.splits import Split

# Per-sample cap in the mean loss. Without it, one outlier would decide every tie in accuracy.
MAX_SAMPLE_LOSS = 50


@dataclass(frozen=True)
class Predictions:
    """Per-sample predictions, with one row for each output in `names`."""

    names: list[str]
    predicted: Tensor  # (outputs, N)
    labels: Tensor  # (outputs, N)
    confidence: Tensor  # (outputs, N), the largest softmax probability
    losses: Tensor  # (outputs, N)

    @property
    def correct(self) -> Tensor:
        return self.predicted == self.labels

    @property
    def accuracy(self) -> dict[str, float]:
        return self.get_scores("accuracy")

    def get_scores(self, metric: str) -> dict[str, float]:
        outputs = zip(self.names, self.labels.numpy(), self.predicted.numpy(), strict=True)
        return {
            name: compute_score(metric, labels, predicted) for name, labels, predicted in outputs
        }

    @property
    def median_loss(self) -> dict[str, float]:
        """The median loss of each output, with NaN treated as infinity."""
        medians = self.losses.nan_to_num(nan=torch.inf).median(dim=1).values
        return dict(zip(self.names, medians.tolist(), strict=True))

    @property
    def loss(self) -> dict[str, float]:
        """The mean loss of each output, with each sample's loss capped at `MAX_SAMPLE_LOSS`."""
        means = self.losses.clamp(max=MAX_SAMPLE_LOSS).mean(dim=1)
        return dict(zip(self.names, means.tolist(), strict=True))


def get_evaluation_batch_size(data: Split, batch_size: int) -> int:
    """Return the inference batch size for a training `batch_size`.

    A GPU fits larger batches without gradients. A CPU is fastest when a batch fits in its cache.
    """
    return batch_size * (8 if data.hardware.device.type == "cuda" else 1)


def predict_split(network: HeadedNetwork, data: Split, batch_size: int) -> Predictions:
    """Run `network` in evaluation mode on `data` and return its predictions on the CPU."""
    with use_eval_mode(network):
        batches = [
            network.pair_with_labels(call_model(network, inputs), labels).values()
            for inputs, labels in data.iterate_batches(get_evaluation_batch_size(data, batch_size))
        ]
    outputs = []
    for output in zip(*batches, strict=True):
        logits, labels = map(torch.cat, zip(*output, strict=True))
        losses = cross_entropy(logits, labels, reduction="none")
        outputs.append((logits.argmax(dim=1), labels, logits.softmax(dim=1).amax(dim=1), losses))
    columns = (torch.stack(column).cpu() for column in zip(*outputs, strict=True))
    return Predictions(network.output_names, *columns)
