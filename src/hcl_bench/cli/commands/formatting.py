"""Formatting that several commands share."""


def format_size(byte_count: int) -> str:
    unit, scale = next(
        ((unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6)) if byte_count >= scale),
        ("kB", 1e3),
    )
    return f"{byte_count / scale:,.1f} {unit}"
