"""Choosing a format for each layer, and saving quantized models."""

from fulmen._precision.checkpoints import load, save
from fulmen._precision.plans import Plan
from fulmen._precision.search import search

__all__ = ["Plan", "load", "save", "search"]
