"""Quantized models as safetensors files."""

import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._precision import files, layers, packed_layers
from fulmen._precision.packed_layers import PackedLayer, Setting
from fulmen._pytorch import private

_KIND, _VERSION = "checkpoint", 1
_METADATA_KEY = "fulmen"


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: x for name, x in model.named_modules() if isinstance(x, PackedLayer)}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def save(model: nn.Module, path: files.PathLike) -> None:
    """Write all of a model's parameters and buffers, and how its layers are packed."""
    import safetensors.torch

    layers.require_module(model)
    model = layers.original(model)
    tensors = _tensors(model)
    if unset := [name for name, x in tensors.items() if x.is_meta]:
        raise ValueError(f"{unset[0]} is on the meta device, and has no values to save")
    first_names: dict[Tensor, str] = {}
    aliases = {name: first for name, x in tensors.items() if (first := first_names.setdefault(x, name)) != name}
    stored = {name: x.detach().to("cpu", copy=True).contiguous() for x, name in first_names.items()}
    packed, checksums = _packed_layers(model), {name: _checksum(x) for name, x in stored.items()}
    description = files.described(
        _KIND,
        _VERSION,
        layers={name: x._setting._asdict() for name, x in packed.items()},
        depths={name: x._depth for name, x in packed.items()},
        aliases=aliases,
        checksums=checksums | {name: checksums[first] for name, first in aliases.items()},
    )
    with files.replacing(path) as partial:
        safetensors.torch.save_file(stored, partial, {"format": "pt", _METADATA_KEY: description})


def _read(path: files.PathLike) -> tuple[dict[str, Setting], dict[str, int], dict[str, Tensor]]:
    import safetensors

    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {os.fspath(path)}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY, "")
            tables = files.read_description(path, text, _KIND, _VERSION, "layers", "depths", "aliases", "checksums")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{os.fspath(path)} is truncated, or is no safetensors file: {error}") from None
    packed, depths, aliases, checksums = tables
    try:
        for name, tensor in tensors.items():
            if _checksum(tensor) != checksums[name]:
                raise ValueError(f"the checksum of {name} is wrong")
        for name, first in aliases.items():
            if name in tensors or checksums.get(name, checksums[first]) != checksums[first]:
                raise ValueError(f"{name} is not tied to {first}")
        if lost := checksums.keys() - tensors.keys() - aliases.keys():
            raise ValueError(f"it has lost {min(lost)}")
        settings = {name: Setting(**fields).checked() for name, fields in packed.items()}
        return settings, depths, tensors | {name: tensors[first] for name, first in aliases.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)} is damaged: {error}") from None


def _differ(a: Tensor, b: Tensor) -> bool:
    return a is not b and not torch.equal(a, b)


def _mismatches(model: nn.Module, depths: dict[str, int], found: dict[str, Tensor]) -> Iterator[str]:
    """A buffer that `state_dict` leaves out is needed only where the model has no values for it."""
    for name, layer in _packed_layers(model).items():
        if name not in depths:
            yield f"it has no packed layer {name!r}"
        elif depths[name] != layer._depth:  # Padding hides that from the shapes.
            yield f"the layer {name!r} takes {depths[name]} features there, not {layer._depth}"
    wanted = _tensors(model)
    optional = {x for module in model.modules() for x in private.unsaved_buffers(module) if x is not None}
    first_names: dict[Tensor, str] = {}
    for name, tensor in wanted.items():
        if tensor in optional and not tensor.is_meta:
            found.pop(name, None)
        elif name not in found:
            yield f"it lacks {name}"
        elif found[name].shape != tensor.shape or not (
            found[name].dtype == tensor.dtype or (found[name].is_floating_point() and tensor.is_floating_point())
        ):
            yield f"its {name} is {found[name].dtype}{list(found[name].shape)}, not {tensor.dtype}{list(tensor.shape)}"
        elif (first := first_names.setdefault(tensor, name)) != name and _differ(found[first], found[name]):
            yield f"its {first} and {name} differ, and the model ties them"
    yield from (f"the model has no {name}" for name in found if name not in wanted)


def _assign(model: nn.Module, found: dict[str, Tensor], homes: dict[str, torch.device]) -> None:
    """Whatever needs memory is made before the first tensor changes. Tied tensors stay tied."""
    wanted = {name: x for name, x in _tensors(model).items() if name in found or x.is_meta}
    made: dict[Tensor, Tensor] = {}
    for name, tensor in wanted.items():
        if tensor.is_meta and tensor not in made:
            value = found[name].to(homes.get(name.rpartition(".")[0], "cpu"), tensor.dtype)
            made[tensor] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    with torch.no_grad():
        for name, tensor in wanted.items():
            owner, _, key = name.rpartition(".")
            if tensor.is_meta:
                setattr(model.get_submodule(owner), key, made[tensor])
            else:
                tensor.copy_(found[name])


def load(model: nn.Module, path: files.PathLike) -> None:
    """Pack a model's layers as they were when saved, and fill it from the file. On an error it stays as it was.

    The model may be unquantized, or on the meta device, from which its tensors go to the CPU.
    """
    layers.require_module(model)
    model = layers.original(model)
    settings, depths, found = _read(path)
    undoing: list[Any] = []
    homes = {}
    try:
        try:
            wanted = packed_layers.still_to_pack(model, settings)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} does not fit the model: {error}") from None
        for name, setting in wanted.items():
            layer = model.get_submodule(name)
            homes[name] = torch.device("cpu") if layer.weight.is_meta else layer.weight.device
            shapes = packed_layers.packed_state(name, packed_layers.matrix_of(layer, layer.weight).to("meta"), setting)
            undoing.append(packed_layers.install(layer, setting, shapes))
        if problems := list(_mismatches(model, depths, found)):
            more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise ValueError(f"{os.fspath(path)} does not fit the model: {'; '.join(problems[:3])}{more}")
        _assign(model, found, homes)
    except BaseException:
        for undo in undoing:
            undo()
        raise
