"""The `dataset.max_gb` limit, which is checked from shapes before memory is allocated."""

from hcl_bench.errors import UserError


def check_size(size_in_bytes: float, max_gb: float) -> None:
    if size_in_bytes > max_gb * 1e9:
        raise UserError(
            f"the data would take {size_in_bytes / 1e9:.3g} GB, exceeding "
            f"dataset.max_gb={max_gb:g}: use fewer samples or a smaller dataset.image_size, "
            "or raise the limit"
        )
