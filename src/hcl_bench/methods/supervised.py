"""A network with a method's heads and loss: what `Trainer` trains and `attach_heads` returns."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from hcl_bench.errors import UserError, format_list, summarize_error
from hcl_bench.heads.head import OUTPUT, Head
from hcl_bench.heads.network import HeadedNetwork, Logits
from hcl_bench.heads.tracing import Trace, use_eval_mode
from hcl_bench.inputs import call_model, map_inputs
from hcl_bench.methods.method import HeadOutput, Method, Output
from hcl_bench.methods.outputs import Targets, build_outputs, concatenate_copies
from hcl_bench.methods.targets import validate_labels


class SupervisedNetwork(HeadedNetwork):
    """A `HeadedNetwork` whose classifiers and loss come from `method`."""

    def __init__(self, trace: Trace, heads: Sequence[Head], method: Method) -> None:
        method = deepcopy(method)  # so that its private attributes belong to one run
        super().__init__(trace, heads, method.classifier)
        if type(method.view_count) is not int or method.view_count < 1:
            raise UserError(
                f"{type(method).__name__}.view_count is {method.view_count}, but must be an "
                "integer of at least 1"
            )
        self.method = method
        self.needs_progress = False
        self._example = trace.example

    def initialize_state(self, sample_count: int | None) -> None:
        """Build the method's state for `sample_count` training samples, as a submodule."""
        self.method = self._bind_new_state(self.method, sample_count)
        self.method_state = self.method.state

    def loss(
        self,
        logits: Logits,
        labels: Tensor,
        progress: float | Tensor | None = None,
        *,
        label_smoothing: float = 0.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        sample_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the loss at `progress`, from 0 to 1. Most keywords are as in `cross_entropy`.

        For a method with several views, `logits` come from the concatenated views, and `labels`
        and `sample_indices` are those of one view.
        """
        if progress is None and self.needs_progress:
            raise UserError(
                f"{type(self.method).__name__} changes over training: pass progress=step / steps"
            )
        progress = torch.as_tensor(0.0 if progress is None else progress, device=labels.device)
        view_count = self.method.view_count
        has_views = view_count > 1 and len(logits.final) == view_count * len(labels)
        if has_views:
            labels, sample_indices = concatenate_copies((labels, sample_indices), view_count)
        validate_labels(labels, logits.final, ignore_index)
        targets = Targets(labels, sample_indices, label_smoothing, weight, ignore_index)
        loss, _ = self._apply_method(self.method, logits, targets, progress, has_views)
        # DistributedDataParallel waits for a gradient from every head, so unused ones get zeros.
        return sum((head_logits[:0].sum() for head_logits in logits.hidden.values()), loss)

    def compute_loss(
        self,
        logits: Logits,
        labels: Tensor,
        progress: Tensor,
        label_smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        ignore_index: int | None = None,
        *,
        sample_indices: Tensor | None = None,
        has_views: bool = False,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the method's loss, and the cross-entropy of each classifier by name.

        Nothing is read from the device. `has_views` says that the batch concatenates the method's
        views. Before `initialize_state`, the batch counts as the training split of a new state.
        """
        method = self.method
        if sample_indices is None:
            sample_indices = torch.arange(len(labels), device=labels.device)
        if self.method_state is None:
            method = self._bind_new_state(method, len(labels))
        targets = Targets(labels, sample_indices, label_smoothing, class_weights, ignore_index)
        return self._apply_method(method, logits, targets, progress, has_views)

    def check_loss(self) -> None:
        """Evaluate the loss on the example batch, to raise errors early and set `needs_progress`.

        The weights, the modes, the method's state and the CPU generator are unchanged.
        """
        device = next((weight.device for weight in self.parameters()), None)
        with use_eval_mode(self), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            logits = call_model(self, map_inputs(lambda x: x.to(device), self._example))
            indices = torch.arange(len(logits.final), device=device)
            method = self._bind_new_state(self.method, len(indices))
            losses = []
            for progress in torch.linspace(0, 1, 11, device=device):
                torch.default_generator.manual_seed(0)
                targets = Targets(torch.zeros_like(indices), indices)
                losses.append(self._check_step(deepcopy(method), logits, targets, progress))
        self.needs_progress = not all(
            loss.allclose(losses[0], rtol=0, atol=0, equal_nan=True) for loss in losses
        )

    def _check_step(
        self, method: Method, logits: Logits, targets: Targets, progress: Tensor
    ) -> Tensor:
        name = f"{type(method).__name__}.loss"
        try:
            loss, _ = self._apply_method(method, logits, targets, progress, has_views=False)
        except UserError as error:
            raise UserError(f"{error}: {format_list(head.name for head in self.heads)}") from error
        except Exception as error:
            hints = [
                f"; head {head} returns shape {tuple(output.shape[1:])} for "
                f"{self.class_count} classes, so it is not a classifier and has no cross_entropy"
                for head, output in logits.hidden.items()
                if head not in self.output_names
            ]
            message = f"{name} raised {type(error).__name__}: {summarize_error(error)}"
            raise UserError(message + "".join(hints[:1])) from error
        if not isinstance(loss, Tensor) or loss.dim():
            raise UserError(f"{name} must return a tensor of one number")
        trained = {*self.parameters(), *(() if method.state is None else method.state.parameters())}
        outputs = [logits.final, *logits.hidden.values()]
        for parameter in _find_parameters([loss]) - trained - _find_parameters(outputs):
            raise UserError(
                f"{name} uses a parameter of shape {tuple(parameter.shape)} that no optimizer "
                "updates: return it from build_state, or freeze it with requires_grad_(False)"
            )
        return loss.detach()

    def _bind_new_state(self, method: Method, sample_count: int | None) -> Method:
        """Return a copy of `method` with a new `state`, or `method` itself if it builds none."""
        state = method.build_state(self.feature_shapes, self.class_count, sample_count)  # type: ignore[arg-type]
        if state is None:
            return method
        if not isinstance(state, nn.Module):
            raise UserError(
                f"{type(method).__name__}.build_state returned a {type(state).__name__}, but must "
                "return an nn.Module"
            )
        self.move_to_backbone(state).train(self.training)
        return method.model_copy(update={"state": state})

    def _apply_method(
        self, method: Method, logits: Logits, targets: Targets, progress: Tensor, has_views: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        final, hidden = build_outputs(self, logits, targets, method.view_count, has_views)
        outputs: dict[str, Output] = {OUTPUT: final} | {h.head.name: h for h in hidden}
        loss = self._restrict_method(method, hidden).loss(final, hidden, progress)
        return loss, {n: outputs[n].cross_entropy for n in self.output_names if n in outputs}

    def _restrict_method(self, method: Method, hidden: Sequence[HeadOutput]) -> Method:
        """Return `method` without the per-head values of heads whose layer was skipped."""
        if len(hidden) == len(self.heads):
            return method
        head_indices = [self.heads.index(output.head) for output in hidden]
        per_head_values = {
            k: v for k, v in method if isinstance(v, tuple) and len(v) == len(self.heads)
        }
        return method.model_copy(
            update={k: tuple(v[i] for i in head_indices) for k, v in per_head_values.items()}
        )


def _find_parameters(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the parameters that a backward pass from `outputs` would give a gradient."""
    pending, visited = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in visited)
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
