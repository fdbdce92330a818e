"""Fulmen as a back end of `torch.compile`."""

from fulmen.dynamo._compiler import ThunderCompiler, thunderfx

__all__ = ["ThunderCompiler", "thunderfx"]
