"""The exit codes and one-line errors that all commands share."""

import signal
import sys
from collections.abc import Callable

from hcl_bench.errors import UserError

ERROR_EXIT_CODE = 2


def run_command(command: Callable[[], int], interrupt_message: str = "Stopped.") -> int:
    """Return the exit code of `command`. SIGTERM interrupts it as Ctrl-C does."""
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        return command()
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupt_message}", file=sys.stderr)
        return 128 + (signal.SIGTERM if interrupt.args else signal.SIGINT)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return ERROR_EXIT_CODE
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _raise_interrupt(*_: object) -> None:
    raise KeyboardInterrupt("SIGTERM")
