"""Running tasks in this process or in worker processes, and estimating their cost."""
