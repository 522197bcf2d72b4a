"""Resolving the variants of a study, planning its runs, and driving it to completion."""
