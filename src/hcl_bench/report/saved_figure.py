"""Metadata of a figure file. This module does not import Matplotlib, which is slow to load."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SavedFigure:
    """A PNG file in the report directory, with a PDF of the same stem."""

    filename: str
    dataset: str  # empty for an overview of all rows
    caption: str
    column_count: int
