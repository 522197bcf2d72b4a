"""Hydra's config files. This is a package so that they are installed with the code."""
