"""Patches that remove repeated work from the tests and from their forked processes."""

import io
import pickle
from functools import cache

import hydra
from omegaconf import OmegaConf


def cache_hydra_configs():
    """Memoize YAML parsing and `hydra.compose`. Call it before `hcl_bench` imports `compose`.

    Each caller gets a copy of its own. Interpolations such as `${oc.env:...}` stay unresolved in
    the cache, so they read the current environment.
    """
    load, compose = OmegaConf.load, hydra.compose

    @cache
    def parse_to_pickle(text):
        return pickle.dumps(load(io.StringIO(text)))

    @cache
    def compose_to_pickle(config_name, overrides):
        return pickle.dumps(compose(config_name, list(overrides)))

    def load_cached(file):
        # Only the built-in files, so that a YAML error in a test's file keeps its file name.
        is_builtin = "/conf/" in str(file) and isinstance(file, io.TextIOBase)
        return pickle.loads(parse_to_pickle(file.read())) if is_builtin else load(file)

    def compose_cached(config_name, overrides=()):
        return pickle.loads(compose_to_pickle(config_name, tuple(overrides)))

    OmegaConf.load, hydra.compose = staticmethod(load_cached), compose_cached


def skip_figures(set_attribute):
    """Make reports draw no figures. `set_attribute` is `setattr` or `monkeypatch.setattr`."""
    from hcl_bench.report import building

    set_attribute(building, "put_figures", _draw_nothing)


def are_figures_skipped():
    from hcl_bench.report import building

    return building.put_figures is _draw_nothing


def _draw_nothing(*_, **__):
    return []
