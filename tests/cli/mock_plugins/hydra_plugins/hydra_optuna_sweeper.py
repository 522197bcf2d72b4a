"""A mock of Hydra's Optuna sweeper: it runs a grid, and records the best job by `direction`."""

import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore

Direction = Enum("Direction", ["minimize", "maximize"])


@dataclass
class SweeperConfig:
    _target_: str = f"{__name__}.MockOptunaSweeper"
    direction: Direction = Direction.minimize
    n_jobs: int = 2


class MockOptunaSweeper(BasicSweeper):
    def __init__(self, direction, n_jobs):
        super().__init__(max_batch_size=n_jobs)
        self.select_best = max if direction is Direction.maximize else min

    def sweep(self, arguments):
        jobs = [job for batch in super().sweep(arguments) for job in batch]
        best_job = self.select_best(jobs, key=lambda job: job.return_value)
        summary = {"lr": best_job.cfg.lr, "value": best_job.return_value}
        Path("best_trial.json").write_text(json.dumps(summary))


ConfigStore.instance().store(group="hydra/sweeper", name="optuna", node=SweeperConfig)
