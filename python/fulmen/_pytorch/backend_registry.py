"""Makes `torch.compile(backend="fulmen")` work without the package's entry point, and without importing Dynamo."""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def _add_entry_point(registry: Any) -> None:
    from importlib.metadata import EntryPoint

    entry = EntryPoint("fulmen", "fulmen.dynamo._compiler:backend", "torch_dynamo_backends")
    getattr(registry, "_BACKENDS", {}).setdefault(entry.name, entry)


class _RegistryLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_entry_point(module)


class _RegistryFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _RegistryLoader(name, spec.loader.path)
        return spec


def register_backend() -> None:
    if _REGISTRY in sys.modules:
        _add_entry_point(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryFinder())
