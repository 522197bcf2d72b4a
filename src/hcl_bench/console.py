"""Terminal output. Progress bars are shown only on a TTY, to keep them out of logs."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_is_progress_enabled = True


def log_message(message: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a Windows code page may lack λ
    tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
    sys.stdout.flush()


def create_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    disable = None if _is_progress_enabled else True
    return tqdm(items, disable=disable, leave=False, dynamic_ncols=True, **options)


def disable_progress_bars() -> None:
    """Disable progress bars in a worker process, whose parent shows the progress."""
    global _is_progress_enabled
    _is_progress_enabled = False
    tqdm.set_lock(threading.RLock())  # a killed worker would leak tqdm's default semaphore


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
