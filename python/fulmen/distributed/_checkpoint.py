"""Checkpoints that any number of ranks can load, and that a failed save leaves whole."""

import io
import json
import numbers
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fulmen._precision.files import replacing
from fulmen._pytorch.trees import map_leaves
from fulmen.distributed import _checksums
from fulmen.distributed._layout import Layout
from fulmen.distributed._state import named_weights, share_buffers

_VERSION = 2
_INDEX = "fulmen-checkpoint.json"


class _Index(NamedTuple):
    generation: int  # The number of the folder that has the latest whole checkpoint.
    checksums: dict[str, int]  # Of that folder's files. Version 1 has none.


def _packed(what: str, value: object) -> Tensor:
    """Refuses what could not be loaded, while the earlier checkpoint still exists."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        data = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
        _unpacked(data)
    except Exception as error:
        raise TypeError(f"{what} may hold only tensors, numbers, strings and plain containers of those") from error
    return data


def _without_numpy(leaf: Any) -> Any:
    """A scheduler may have made the learning rate one of NumPy's scalars."""
    return leaf.item() if isinstance(leaf, numbers.Number) and hasattr(leaf, "item") else leaf


def _unpacked(data: Tensor) -> Any:
    return torch.load(io.BytesIO(bytes(data.tolist())), weights_only=True, map_location="cpu")


def _read_index(path: Path) -> _Index:
    try:
        index = json.loads((path / _INDEX).read_bytes())
        if (version := index["version"]) in range(1, _VERSION + 1):
            checksums = dict(index.get("checksums", {}))
            if (version > 1 and ".metadata" not in checksums) or any(Path(name).name != name for name in checksums):
                raise ValueError("it does not list the checkpoint's files")
            return _Index(int(index["generation"]), checksums)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path / _INDEX} is damaged") from error
    raise ValueError(f"{path} has version {version!r} of the checkpoint format; this Fulmen reads up to {_VERSION}")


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


def _publish(path: Path, index: _Index) -> None:
    with replacing(path / _INDEX) as draft:
        draft.write_text(json.dumps({"version": _VERSION, **index._asdict()}))
    shutil.rmtree(_folder(path, index.generation - 1), ignore_errors=True)


def save(path: Path, layout: Layout, optimizer: Any, extra: object) -> None:
    share_buffers(layout)
    state = {"extra": _packed("extra", extra)}
    for name, value in layout.model.state_dict().items():
        state[f"model/{name}"] = value if isinstance(value, Tensor) else _packed(name, value)
    for name, parameter, group in _optimized(layout.model, optimizer):
        others = {}
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                state[f"optimizer/{name}/{key}"] = value
            else:
                others[key] = value
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        rest = map_leaves(_without_numpy, {"state": others, "group": settings})
        state[f"optimizer/{name}"] = _packed("the optimizer's state", rest)
    generation = _read_index(path).generation + 1 if (path / _INDEX).exists() else 0
    _run(dcp.save, state, _folder(path, generation), planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))
    index = _Index(generation, _checksums.of_written_files(_folder(path, generation)))
    try:
        if not dist.is_initialized() or dist.get_rank() == 0:
            _publish(path, index)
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
    index = _read_index(path)
    folder = _folder(path, index.generation)
    _checksums.verify(folder, index.checksums)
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
    extra, loaded = _unpacked(state["extra"]), {name: state[f"model/{name}"] for name in own}
    loaded |= {name: _unpacked(loaded[name]) for name, value in own.items() if not isinstance(value, Tensor)}

    if optimizer is not None:
        saved = optimizer.state_dict() | {"state": {}}
        places = [(number, group) for group in saved["param_groups"] for number in group["params"]]
        for (name, _, _), (number, group) in zip(optimized, places, strict=True):
            rest = _unpacked(state[f"optimizer/{name}"])
            group.update(rest["group"])
            if entry := rest["state"] | {key: state[f"optimizer/{name}/{key}"] for key in moments[name]}:
                saved["state"][number] = entry
        optimizer.load_state_dict(saved)
    layout.model.load_state_dict(loaded)
    return extra
