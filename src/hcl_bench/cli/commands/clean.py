"""`hcl-bench clean`."""

import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from hcl_bench.cli.commands.formatting import format_size
from hcl_bench.console import format_count, log_message
from hcl_bench.errors import UserError
from hcl_bench.storage.cleaning import Checkpoint, delete_checkpoints, list_checkpoints


def execute_command(options: Namespace) -> int:
    by_reason = defaultdict(list)
    for checkpoint in list_checkpoints(options.output_dir, options.study):
        by_reason[checkpoint.retention_reason].append(checkpoint)
    deletable = by_reason.pop(None, [])
    for checkpoint in deletable:
        log_message(f"{format_size(checkpoint.size):>9}  {checkpoint.path}")
    for reason, checkpoints in by_reason.items():
        log_message(f"Keeping {_format_total(checkpoints)}: {reason}")
    if not deletable:
        log_message("Nothing to delete.")
        return 0
    if not (options.yes or _confirm_deletion(deletable)):
        log_message("Nothing was deleted.")
        return 1
    deleted = delete_checkpoints(options.output_dir, options.study, deletable)
    log_message(f"Deleted {_format_total(deleted)}.")
    return 0


def _confirm_deletion(checkpoints: Sequence[Checkpoint]) -> bool:
    total = _format_total(checkpoints)
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError(f"standard input is not a terminal: pass --yes to delete {total}")
    log_message(f"Delete {total}? These runs can then no longer predict, export or resume. [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _format_total(checkpoints: Sequence[Checkpoint]) -> str:
    size = sum(checkpoint.size for checkpoint in checkpoints)
    return f"{format_count(len(checkpoints), 'checkpoint')} ({format_size(size)})"
