"""Inspecting, explaining and comparing compiled callables."""
