"""Search spaces: fixed lists of values, and log-scale axes that extend past their ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from typing import Any

from hcl_bench.settings.points import Grid, Point

MAX_GRID_INDEX = 40


def can_be_log_scale(values: Sequence[Any]) -> bool:
    is_positive = all(isinstance(value, float) and value > 0 for value in values)
    return len(values) > 1 and is_positive and all(a < b for a, b in pairwise(values))


@dataclass(frozen=True)
class Space:
    """A log-scale axis repeats the ratios of its values: 0.1, 0.3, 1 extends to 0.03 and 3."""

    axes: Grid
    log_scale_axes: tuple[str, ...] = ()  # the learning rate first
    coupled_axes: tuple[str, ...] = ()  # two log-scale axes whose product matters most
    is_valid: Callable[[Point], bool] = lambda point: True

    @property
    def grid(self) -> list[Point]:
        combinations = product(*self.axes.values())
        return [Point(zip(self.axes, values, strict=True)) for values in combinations]

    @property
    def center(self) -> Point:
        return Point({name: values[(len(values) - 1) // 2] for name, values in self.axes.items()})

    def get_neighbors(self, point: Point) -> list[Point]:
        """Return one step each way on each log-scale axis, and all other values of each list."""
        neighbors = []
        for name, values in self.axes.items():
            if name in self.log_scale_axes:
                neighbors += self._move_point(point, {name: -1}) + self._move_point(
                    point, {name: 1}
                )
            else:
                neighbors += [Point(point | {name: v}) for v in values if v != point[name]]
        return neighbors

    def get_diagonal_neighbors(self, point: Point) -> list[Point]:
        """Return the two points that keep the product of the coupled axes constant."""
        if len(self.coupled_axes) != 2:
            return []
        moves = (dict(zip(self.coupled_axes, steps, strict=True)) for steps in ((-1, 1), (1, -1)))
        return [neighbor for move in moves for neighbor in self._move_point(point, move)]

    def propose_lower_lr(self, point: Point, tried: Sequence[Point]) -> list[Point]:
        """Return `point` two steps below every tried value of the first log-scale axis."""
        for name in self.log_scale_axes[:1]:
            lowest_index = min(self._get_index(name, other) for other in tried)
            return self._move_point(point, {name: lowest_index - 2 - self._get_index(name, point)})
        return []

    def _move_point(self, point: Point, steps: dict[str, int]) -> list[Point]:
        """Return `point` moved by `steps` grid indices, or nothing if the result is invalid."""
        indices = {name: self._get_index(name, point) + step for name, step in steps.items()}
        if max(map(abs, indices.values())) > MAX_GRID_INDEX:
            return []
        values = {n: _extend_axis(self.axes[n])[MAX_GRID_INDEX + i] for n, i in indices.items()}
        return list(filter(self.is_valid, [Point(point | values)]))

    def _get_index(self, name: str, point: Point) -> int:
        return _extend_axis(self.axes[name]).index(point[name]) - MAX_GRID_INDEX


@cache
def _extend_axis(values: tuple[Any, ...]) -> list[Any]:
    """Return the values at the grid indices from -MAX_GRID_INDEX to MAX_GRID_INDEX."""

    def extrapolate(index: int) -> float:
        period, offset = divmod(index, len(values) - 1)
        return float(f"{values[offset] * (values[-1] / values[0]) ** period:.6g}")

    indices = range(-MAX_GRID_INDEX, MAX_GRID_INDEX + 1)
    return [values[i] if 0 <= i < len(values) else extrapolate(i) for i in indices]
