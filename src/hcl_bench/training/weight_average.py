"""An exponential moving average of a network's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """Averages the floating-point parameters and buffers, starting from their current values.

    torch's `AveragedModel` is not used because it also averages integer buffers, such as indices.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self._network, self._update_averages = network, get_ema_multi_avg_fn(decay)
        self.weights = self._copy_weights()

    def update(self) -> None:
        self._update_averages(list(self.weights.values()), list(self._get_weights().values()), None)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, average in self.weights.items():
            average.copy_(weights[name])

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Put the averages into the network, and restore its weights on exit."""
        trained_weights = self._copy_weights()
        self._network.load_state_dict(self.weights, strict=False)
        try:
            yield
        finally:
            self._network.load_state_dict(trained_weights, strict=False)

    def _get_weights(self) -> dict[str, Tensor]:
        return {k: v for k, v in self._network.state_dict().items() if v.is_floating_point()}

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self._get_weights().items()}
