"""The fast paths that change how numbers are rounded."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FastPathSwitches:
    """These fields are part of a run id, which omits those at their default of False."""

    channels_last: bool = False
    winograd: bool = False
    cuda_graph: bool = False
    compile: bool = False
