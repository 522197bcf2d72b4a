"""The options of Ray jobs, composed against the mock of the launcher's schema."""

import shutil
from pathlib import Path

from omegaconf import OmegaConf
from support import run_cli


def test_ray_job_without_gpus_has_them_hidden():
    shutil.copytree(Path(__file__).with_name("mock_plugins"), Path.cwd(), dirs_exist_ok=True)
    result = run_cli("launcher=ray", "--cfg", "hydra", "--package", "hydra.launcher.ray.remote")
    assert result.returncode == 0, result.stderr
    options = OmegaConf.create(result.stdout)
    assert options.num_gpus == 0
    assert options.runtime_env.env_vars == {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
