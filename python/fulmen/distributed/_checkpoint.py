"""Checkpoints that any number of ranks can load, and that a failed save leaves whole."""

import io
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fulmen.distributed._layout import Layout
from fulmen.distributed._state import named_weights, share_buffers

_VERSION = 1
_INDEX = "fulmen-checkpoint.json"


def _packed(value: object) -> Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)


def _unpacked(data: Tensor) -> Any:
    return torch.load(io.BytesIO(bytes(data.tolist())), weights_only=True, map_location="cpu")


def _generation(path: Path) -> int:
    """The number of the folder that has the latest whole checkpoint."""
    try:
        index = json.loads((path / _INDEX).read_text())
        version, generation = index["version"], int(index["generation"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path / _INDEX} is damaged") from error
    if version != _VERSION:
        raise ValueError(f"{path} has version {version!r} of the checkpoint format; this Fulmen reads {_VERSION}")
    return generation


def _folder(path: Path, generation: int) -> Path:
    return path / f"shards-{generation}"


def _optimized(model: torch.nn.Module, optimizer: Any) -> list[tuple[str, Tensor, dict[str, Any]]]:
    """Each of the optimizer's parameters, with its name and its group."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = optimizer.param_groups if optimizer is not None else []
    if any(id(parameter) not in names for group in groups for parameter in group["params"]):
        raise ValueError("the optimizer has a parameter that is not the model's")
    return [(names[id(parameter)], parameter, group) for group in groups for parameter in group["params"]]


def _run(operation: Any, state: dict[str, Tensor], folder: Path, **options: Any) -> None:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About running in one process.
            operation(state, checkpoint_id=folder, **options)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise RuntimeError(f"the checkpoint in {folder} could not be used: {cause!r}") from None


def _publish(path: Path, generation: int) -> None:
    draft = path / f"{_INDEX}.new"
    with draft.open("w") as file:
        json.dump({"version": _VERSION, "generation": generation}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path / _INDEX)
    shutil.rmtree(_folder(path, generation - 1), ignore_errors=True)


def save(path: Path, layout: Layout, optimizer: Any, extra: object) -> None:
    share_buffers(layout)
    state = {"extra": _packed(extra)}
    try:
        _unpacked(state["extra"])
    except Exception as error:
        raise TypeError("extra may hold only tensors, numbers, strings and plain containers of those") from error
    for name, value in layout.model.state_dict().items():
        state[f"model/{name}"] = value if isinstance(value, Tensor) else _packed(value)
    for name, parameter, group in _optimized(layout.model, optimizer):
        others = {}
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                state[f"optimizer/{name}/{key}"] = value
            else:
                others[key] = value
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        state[f"optimizer/{name}"] = _packed({"state": others, "group": settings})
    generation = _generation(path) + 1 if (path / _INDEX).exists() else 0
    _run(dcp.save, state, _folder(path, generation), planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))
    try:
        if not dist.is_initialized() or dist.get_rank() == 0:
            _publish(path, generation)
    finally:
        if dist.is_initialized():
            dist.barrier()


def _stored_types(folder: Path) -> dict[str, Any]:
    try:
        return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:
        raise RuntimeError(f"the checkpoint in {folder} could not be used: {error!r}") from None


def _check_model(layout: Layout, own: dict[str, Any], stored: dict[str, Any]) -> None:
    """Judges the weights of all stages, so that every rank comes to the same verdict."""
    shapes = {name: list(value.shape) if isinstance(value, Tensor) else None for name, value in own.items()}
    shapes |= {name: list(weight.shape) for name, weight in named_weights(layout)}
    found = {key.removeprefix("model/"): list(entry.size) for key, entry in stored.items() if key.startswith("model/")}
    for name in sorted(shapes.keys() | found.keys()):
        if name not in found or name not in shapes:
            raise ValueError(f"{name} is only in the {'checkpoint' if name in found else 'model'}")
        if shapes[name] not in (None, found[name]):
            raise ValueError(f"{name} has the shape {found[name]} in the checkpoint, and {shapes[name]} in the model")


def load(path: Path, layout: Layout, optimizer: Any) -> Any:
    if not (path / _INDEX).exists():
        raise FileNotFoundError(f"there is no checkpoint in {path}")
    folder = _folder(path, _generation(path))
    stored, own = _stored_types(folder), layout.model.state_dict()
    _check_model(layout, own, stored)
    optimized = _optimized(layout.model, optimizer)

    # Into new tensors, so that a failure changes nothing.
    def blank(key: str, like: object = None) -> Tensor:
        dtype = stored[key].properties.dtype
        return (
            torch.empty_like(like, dtype=dtype)
            if isinstance(like, Tensor)
            else torch.empty(stored[key].size, dtype=dtype)
        )

    state = {"extra": blank("extra")} | {f"model/{name}": blank(f"model/{name}", value) for name, value in own.items()}
    moments: dict[str, list[str]] = {name: [] for name, _, _ in optimized}
    for key in stored:
        name, _, moment = key.removeprefix("optimizer/").rpartition("/")
        if key.startswith("optimizer/") and name in moments:
            moments[name].append(moment)
    for name, parameter, _ in optimized:
        if f"optimizer/{name}" not in stored:
            raise ValueError(f"the checkpoint has no optimizer state for {name}")
        state[f"optimizer/{name}"] = blank(f"optimizer/{name}")
        state |= {f"optimizer/{name}/{key}": blank(f"optimizer/{name}/{key}", parameter) for key in moments[name]}
    _run(dcp.load, state, folder)

    if optimizer is not None:
        saved = optimizer.state_dict() | {"state": {}}
        places = [(index, group) for group in saved["param_groups"] for index in group["params"]]
        for (name, _, _), (index, group) in zip(optimized, places, strict=True):
            rest = _unpacked(state[f"optimizer/{name}"])
            group.update(rest["group"])
            if entry := rest["state"] | {key: state[f"optimizer/{name}/{key}"] for key in moments[name]}:
                saved["state"][index] = entry
        optimizer.load_state_dict(saved)
    loaded = {name: state[f"model/{name}"] for name in own}
    layout.model.load_state_dict({k: v if isinstance(own[k], Tensor) else _unpacked(v) for k, v in loaded.items()})
    return _unpacked(state["extra"])
