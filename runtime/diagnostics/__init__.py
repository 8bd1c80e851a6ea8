"""Diagnostics of a classifier (evaluation, label audit, active learning) and of the machine that runs it."""
