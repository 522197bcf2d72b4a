"""Encoding table rows as feature vectors. The fitted encoding is stored with a run."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hcl_bench.data.limits import check_size
from hcl_bench.errors import UserError, format_list

MAX_CATEGORIES = 100  # per column; rarer and unknown categories are encoded as all zeros


@dataclass(frozen=True)
class TableEncoding:
    """Median imputation for numbers, and one-hot encoding in which empty is a category."""

    medians: dict[str, float]
    flagged: list[str]  # numeric columns with empty cells, which get a missing-value indicator
    categories: dict[str, list[str]]
    decimal_comma_columns: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, rows: Any, max_gb: float, total_row_count: int) -> Self:
        """Fit on the training `rows`, and check that `total_row_count` rows fit in `max_gb`."""
        from hcl_bench.data.readers.table_cells import unify_spellings  # slow pandas import

        numbers = rows.select_dtypes("number")
        categories = {}
        for name in rows.columns.drop(numbers.columns):
            counts = unify_spellings(rows[name]).value_counts().sort_index()
            categories[name] = sorted(counts.nlargest(MAX_CATEGORIES).index)
        encoding = cls(
            medians=numbers.median().fillna(0).to_dict(),
            flagged=[name for name in numbers if numbers[name].isna().any()],
            categories=categories,
            decimal_comma_columns=rows.attrs.get("decimal_comma_columns", []),
        )
        check_size(total_row_count * encoding.encode(rows.iloc[:1]).nbytes, max_gb)
        return encoding

    def encode(self, rows: Any) -> np.ndarray:
        """Encode the DataFrame `rows`, ignoring columns that were not fitted.

        Cells may be a file's strings, or the values that pandas parses from them.
        """
        from hcl_bench.data.readers import table_cells  # slow pandas import

        names = getattr(rows, "columns", ())
        columns = {table_cells.normalize_text(str(name)): rows[name] for name in names}
        if missing := [name for name in (*self.medians, *self.categories) if name not in columns]:
            raise UserError(f"inputs must be a DataFrame with the columns {format_list(missing)}")
        numbers = {
            name: table_cells.parse_numbers(columns[name], name in self.decimal_comma_columns)
            for name in self.medians
        }
        parts = [numbers[name].fillna(median) for name, median in self.medians.items()]
        parts += [numbers[name].isna() for name in self.flagged]
        for name, categories in self.categories.items():
            indices = table_cells.match_categories(columns[name], categories)
            parts.append(indices[:, None] == np.arange(len(categories)))
        return np.ascontiguousarray(np.column_stack([np.asarray(x, np.float32) for x in parts]))
