"""Random generators that belong to one run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class RunGenerators:
    """A private CPU generator and, on a GPU, a private CUDA generator.

    Dropout and weight initialization only draw from torch's default generators, so `activate`
    swaps the private states in. Runs can then be interleaved without affecting one another.
    """

    def __init__(self, device: torch.device, *entropy: int) -> None:
        self._cpu = torch.Generator()
        self._cuda = torch.Generator(device) if device.type == "cuda" else None
        self.seed(*entropy)

    def seed(self, *entropy: int) -> None:
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        self._cpu.manual_seed(seed)
        if self._cuda:
            self._cuda.manual_seed(seed)

    @contextmanager
    def activate(self) -> Iterator[None]:
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def _swap_states(self) -> None:
        default_state = torch.get_rng_state()
        torch.set_rng_state(self._cpu.get_state())
        self._cpu.set_state(default_state)
        if self._cuda:
            # By reference, so that a graph keeps the state that it was captured with.
            default = torch.cuda.default_generators[self._cuda.device.index]
            shared_state = default.graphsafe_get_state()
            default.graphsafe_set_state(self._cuda)
            self._cuda.graphsafe_set_state(shared_state)
