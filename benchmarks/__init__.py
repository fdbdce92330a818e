"""Fulmen against eager and torch.compile. Run `python -m benchmarks --help` from the repository's root."""
