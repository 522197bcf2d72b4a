"""The command line: everything that depends on Hydra's configs, sweeps and launchers."""
