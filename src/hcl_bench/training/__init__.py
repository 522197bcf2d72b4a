"""Training one run: the trainer, its step, optimizers, schedules and data splits."""
