"""`hcl-bench export`."""

from argparse import Namespace

from hcl_bench.console import log_message
from hcl_bench.inference import load_run


def execute_command(options: Namespace) -> int:
    load_run(options.run).export(options.directory, onnx=options.onnx)
    suffix = ". onnxruntime reproduces its logits." * options.onnx
    log_message(f"Exported the backbone to {options.directory}{suffix}")
    return 0
