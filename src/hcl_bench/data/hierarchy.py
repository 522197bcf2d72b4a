"""Coarse labels: each level of a hierarchy partitions the classes into groups."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hcl_bench.errors import UserError, format_list
from hcl_bench.settings.schema import Hierarchy


@dataclass(frozen=True)
class Level:
    name: str
    groups: tuple[str, ...]
    parents: tuple[int, ...]  # the group index of each class


def resolve_levels(hierarchy: Hierarchy | None, class_names: Sequence[str]) -> tuple[Level, ...]:
    """Validate `hierarchy` against `class_names` and return its levels, coarsest first."""
    levels = [_build_level(name, groups, class_names) for name, groups in (hierarchy or {}).items()]
    return tuple(sorted(levels, key=lambda level: len(level.groups)))


def _build_level(name: str, groups: dict[str, list[str]], class_names: Sequence[str]) -> Level:
    members = [
        (unicodedata.normalize("NFC", member), parent)
        for parent, classes in enumerate(groups.values())
        for member in dict.fromkeys(classes)
    ]
    counts = Counter(member for member, _ in members)
    checks = {
        "has unknown classes": [member for member in counts if member not in class_names],
        "omits the classes": [member for member in class_names if member not in counts],
        "assigns multiple groups to": [member for member, count in counts.items() if count > 1],
    }
    errors = [f"{error} {format_list(names)}" for error, names in checks.items() if names]
    if len(groups) < 2:
        errors.append(f"needs at least 2 groups, got {len(groups)}")
    if name in ("fine", "coarse"):
        errors.append("needs another name: fine and coarse are reserved for a variant's targets")
    if errors:
        raise UserError(f"dataset.hierarchy level {name} {'; '.join(errors)}")
    parent_by_class = dict(members)
    return Level(name, tuple(groups), tuple(parent_by_class[member] for member in class_names))
