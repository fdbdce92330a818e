"""The "hf-transformers" recipe: a compiled `generate`. transformers is imported only once it is called."""

from fulmen._generation.recipe import Generation, checked_speculation, is_from_transformers

__all__ = ["Generation", "checked_speculation", "is_from_transformers"]
