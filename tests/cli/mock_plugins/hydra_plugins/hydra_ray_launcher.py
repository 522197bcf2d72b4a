"""A mock of Hydra's Ray launcher: it calls `ray.init` as that does, and runs jobs in-process."""

from dataclasses import dataclass, field
from typing import Any

import ray
from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.config_store import ConfigStore

DEFAULT_OBJECT_STORE_BYTES = 75 * 2**20


@dataclass
class RayConfig:
    init: dict[str, Any] = field(default_factory=lambda: {"address": None})
    remote: dict[str, Any] = field(default_factory=dict)


@dataclass
class LauncherConfig:
    _target_: str = f"{__name__}.MockRayLauncher"
    ray: RayConfig = field(default_factory=RayConfig)


class MockRayLauncher(BasicLauncher):
    def __init__(self, ray):
        super().__init__()
        self.init_arguments = {"object_store_memory": DEFAULT_OBJECT_STORE_BYTES, **ray.init}

    def launch(self, job_overrides, initial_job_idx):
        ray.init(**self.init_arguments)
        return super().launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(group="hydra/launcher", name="ray", node=LauncherConfig)
