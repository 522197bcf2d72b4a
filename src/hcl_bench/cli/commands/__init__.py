"""The subcommands of `hcl-bench` that work on stored runs."""
