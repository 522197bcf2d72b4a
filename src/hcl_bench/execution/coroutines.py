"""Work that can be suspended between launches, so that one thread can interleave several runs."""

from collections.abc import Generator
from enum import Enum, auto


class Resume(Enum):
    """When a suspended coroutine should continue."""

    IMMEDIATELY = auto()
    AFTER_ENQUEUED_WORK = auto()  # any earlier, it would block the thread on its stream


type Coroutine[Result] = Generator[Resume, None, Result]


def run_to_completion[Result](coroutine: Coroutine[Result]) -> Result:
    try:
        while True:
            next(coroutine)
    except StopIteration as stop:
        return stop.value
    finally:
        coroutine.close()  # releases its locks after a KeyboardInterrupt
