"""The exception for errors that the user can fix, and helpers for error messages."""

from collections.abc import Iterable


class UserError(ValueError):
    """Invalid settings, data or files. The CLI prints the message without a traceback."""


def format_list(items: Iterable[object], limit: int = 40) -> str:
    """Join the first `limit` of `items` with commas, and count the remainder."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if that is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
