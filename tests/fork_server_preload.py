"""Imported by the fork server, so that no fork repeats these imports."""

import gc

import speedups
import torch._dynamo  # noqa: F401 (every optimizer imports it)

speedups.cache_hydra_configs()

import hcl_bench.api  # noqa: E402
import hcl_bench.report.figures  # noqa: E402, F401

gc.freeze()  # a collection in a fork would copy every page that holds an object
