"""Which back end serves a group's tensors, and further connections between the same ranks."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from fulmen._pytorch import private

_twins: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def backends_of(group: Any) -> dict[str, str]:
    """By device type. `get_backend` only repeats what the group was given, which may be nothing."""
    return dist.BackendConfig(dist.Backend(dist.get_backend_config(group))).get_device_backend_map()  # type: ignore[return-value]


def default_device(group: Any) -> torch.device | None:
    """A GPU, if the group cannot carry the CPU's tensors."""
    return None if "cpu" in backends_of(group) else torch.device("cuda", torch.cuda.current_device())


def twin_of(group: Any, kind: Any) -> Any:
    """A group of that class with the same ranks and timeout. `new_group` would depend on each rank's other groups."""
    twins = _twins.setdefault(group, {})
    if kind not in twins:
        store = dist.PrefixStore(f"fulmen/{kind.__name__}", private.store_of(group))
        twins[kind] = kind(store, group.rank(), group.size(), private.timeout_of(group))
    return twins[kind]
