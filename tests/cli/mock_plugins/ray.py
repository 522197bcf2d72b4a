"""A mock of Ray, which starts nothing and records how it was initialized."""

import json
import os
from pathlib import Path


def init(address=None, object_store_memory=None, include_dashboard=None):
    if address is not None and object_store_memory is not None:
        raise ValueError("object_store_memory must not be set when connecting to a cluster")
    call = {
        "address": address,
        "object_store_memory": object_store_memory,
        "include_dashboard": include_dashboard,
        "usage_stats": os.environ.get("RAY_USAGE_STATS_ENABLED"),
    }
    Path("ray_init.json").write_text(json.dumps(call))
