"""Runs a backend on a workload in a process of its own, measures it, and reports the results."""
