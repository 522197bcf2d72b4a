"""Run identity, run and study records, checkpoints, and migrations of earlier formats."""
