"""Training one MLP with HCL heads at many points at once, as a stack of M models.

The step is that of `Trainer` with SGD, from the same weights and on the same batches. Unlike
`Trainer`, it evaluates only the last epoch. Activations have the shape (M, features, B).
"""

import torch
from torch import nn

from hcl_bench.models.layers import flatten_features
from hcl_bench.training.schedules import compute_epoch_schedule
from hcl_bench.training.splits import sample_epoch_batches

SAMPLE_CHUNK_SIZE = 128


class StackedMLP:
    """Copies of `network`, an MLP with a head on each hidden layer but the last."""

    def __init__(self, network, model_count):
        def stack_parameters(module):
            linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
            return [
                tensor.detach().repeat(model_count, 1, 1).requires_grad_()
                for linear in linears
                for tensor in (linear.weight, linear.bias[:, None])
            ]

        # The backbone, and then each head. A group alternates weights and biases.
        self.groups = [stack_parameters(m) for m in (network.backbone, *network.classifiers)]

    def train(self, split, recipe, points, seed):
        """Train model i at the `lr`, `weight_decay` and `lam` of `points[i]`."""
        lr, weight_decay, lam = (
            torch.tensor([point.get(name, 0.0) for point in points]).view(-1, 1, 1)
            for name in ("lr", "weight_decay", "lam")
        )
        velocities = [[torch.zeros_like(weight) for weight in group] for group in self.groups]
        for epoch in range(recipe.epochs):
            batches = sample_epoch_batches(len(split), recipe.batch_size, False, [seed, 0, epoch])
            lr_factors = compute_epoch_schedule(recipe, epoch, len(batches))[:, 0] / recipe.lr
            for batch, lr_factor in zip(batches, lr_factors, strict=True):
                self._compute_gradients(*split.get_batch(batch), lam)
                for group, group_velocities in zip(self.groups, velocities, strict=True):
                    _update_group(group, group_velocities, lr * lr_factor, weight_decay, recipe)

    @torch.no_grad()
    def evaluate(self, split):
        """Return the mean cross-entropy (M,), and whether each prediction is correct (M, N)."""
        loss_sums, is_correct = 0, []
        for inputs, labels in split.iterate_batches(SAMPLE_CHUNK_SIZE):
            log_probabilities = self._forward(inputs)[-1].log_softmax(1)
            at_labels = log_probabilities[:, labels, torch.arange(len(labels))]  # (M, B)
            loss_sums -= at_labels.sum(1)
            is_correct.append(at_labels == log_probabilities.amax(1))  # faster than argmax
        return loss_sums / len(split), torch.cat(is_correct, dim=1)

    def _forward(self, inputs):
        """Return the output of each layer of the backbone. The last is the logits."""
        weight, bias, *parameters = self.groups[0]
        outputs = [(weight @ flatten_features(inputs).T).add_(bias)]
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            outputs.append(torch.baddbmm(bias, weight, outputs[-1].relu_()))
        return outputs

    def _compute_gradients(self, inputs, labels, lam):
        *hidden, final = self._forward(inputs)
        head_logits = [
            torch.baddbmm(bias, weight, features)
            for (weight, bias), features in zip(self.groups[1:], hidden[:-1], strict=True)
        ]
        targets = nn.functional.one_hot(labels, final.shape[1]).T.float().contiguous()
        logits, loss_weights = [final, *head_logits], [1, *[lam] * len(head_logits)]
        cross_entropy_gradients = [
            output.detach().softmax(1).sub_(targets).mul_(loss_weight / len(labels))
            for output, loss_weight in zip(logits, loss_weights, strict=True)
        ]
        torch.autograd.backward(logits, cross_entropy_gradients)


@torch.no_grad()
def _update_group(group, velocities, lr, weight_decay, recipe):
    """Clip each model's gradient over `group`, and take one step of SGD with momentum."""
    norms = torch.stack([weight.grad.flatten(1).norm(dim=1) for weight in group]).norm(dim=0)
    clip_factors = (recipe.clip_norm / (norms + 1e-6)).clamp(max=1).view(-1, 1, 1)
    for weight, velocity in zip(group, velocities, strict=True):
        velocity.mul_(recipe.momentum).addcmul_(weight.grad, clip_factors)
        velocity.addcmul_(weight, weight_decay)
        weight.addcmul_(velocity, lr, value=-1)
        weight.grad = None
