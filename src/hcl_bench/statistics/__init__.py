"""Paired differences, confidence intervals and verdicts."""
