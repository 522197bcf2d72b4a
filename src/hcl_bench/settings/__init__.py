"""Frozen, validated settings. No module here imports torch, so errors are reported quickly."""
