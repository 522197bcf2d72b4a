"""Recognizing split names in directory names and array keys."""

import re

SPLIT_PATTERNS = {
    "train": "train(ing)?",
    "test": "test(ing)?",
    "validation": "val(id(ation)?)?|dev",
}


def split_identifier(name: str) -> list[str]:
    """Return the lowercase words of a snake_case or CamelCase `name`."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def match_split_names(name: str) -> list[str]:
    """Return the splits that `name` refers to: ["train"] for `seg_train` or `TrainingData`."""
    words = [re.sub("(set|data|images)$", "", word) for word in split_identifier(name)]
    return [
        split
        for split, pattern in SPLIT_PATTERNS.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
