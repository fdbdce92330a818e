"""The transforms that pack a model's weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fulmen._precision import hardware, layers, packed_layers
from fulmen._precision.packed_layers import PackedLayer, Setting
from fulmen.core.transform_common import Transform


def candidates(model: Any, skip: Sequence[layers.Selector] | None) -> dict[str, Any]:
    """The layers to pack. In a model that has both frozen and trainable ones, the trainable ones are adapters."""
    skipped, shared = layers.left_out(model, skip), layers.shared_parameters(model)
    wanted = {name: x for name, x in layers.linear_layers(model).items() if x not in skipped}
    able = {name: x for name, x in wanted.items() if not packed_layers.obstacle(x, shared)}
    frozen = {name: x for name, x in able.items() if not x.weight.requires_grad}
    return frozen if any(isinstance(x, PackedLayer) for x in wanted.values()) else frozen or able


class PackWeights(Transform):
    """Packs the layers that `_settings` names. With a `device`, each goes there alone, and the rest follows."""

    def __init__(self, device: str | torch.device | None = None) -> None:
        self._device = None if device is None else torch.device(device)

    def _settings(self, model: Any) -> Mapping[str, Setting]:
        raise NotImplementedError

    def transform_module(self, model: Any) -> None:
        model = layers.original(model)
        settings = self._settings(model)
        if self._device is not None and any(x.is_meta for x in model.parameters()):
            raise ValueError("a model on the meta device has no weights to move; leave out device, and load them")
        states = {name: self._state(name, model.get_submodule(name), s) for name, s in settings.items()}
        for setting in set(settings.values()):
            devices = [states[name]["weight_scales"].device for name in settings if settings[name] == setting]
            if setting.may_round_activations:
                rounding = "rounded to it" if setting.activations else "as they are"
                instead = f"weights are decoded, activations are {rounding}, and products are in the model's dtype"
                hardware.warn_without_tensor_cores(devices, setting.scaling, instead)
        for name, setting in settings.items():
            packed_layers.install(model.get_submodule(name), setting, states[name])
        if self._device is not None:
            model.to(self._device)

    def _state(self, name: str, layer: Any, setting: Setting) -> dict[str, torch.Tensor]:
        matrix = packed_layers.matrix_of(layer, layer.weight)
        return packed_layers.packed_state(name, matrix.to(self._device or matrix.device), setting)

    def transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        state = dict(state_dict)
        if isinstance(layer := model.get_submodule(submodule_name), PackedLayer):
            layer._pack_entries(state, "", submodule_name)
        return state

    def reverse_transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        state = dict(state_dict)
        if isinstance(layer := model.get_submodule(submodule_name), PackedLayer):
            layer._unpack_entries(state, "")
        return dict(sorted(state.items(), key=lambda entry: entry[0] != "weight"))


class PackAlike(PackWeights):
    """Packs all of a model's linear layers in one format."""

    def __init__(
        self, setting: Setting, skip: Sequence[layers.Selector] | None, device: str | torch.device | None
    ) -> None:
        super().__init__(device)
        self._setting = setting.checked()
        self._skip = None if skip is None else layers.checked_selectors("skip", skip)

    def _settings(self, model: Any) -> Mapping[str, Setting]:
        skipped = layers.left_out(model, self._skip)
        wanted = {name: x for name, x in layers.linear_layers(model).items() if x not in skipped}
        packed = [name for name, x in wanted.items() if isinstance(x, PackedLayer)]
        packed_layers.still_to_pack(model, dict.fromkeys(packed, self._setting))
        chosen = candidates(model, self._skip)
        if not chosen and not packed:
            raise ValueError(f"the model has no linear layer that can be packed as {self._setting.format}")
        return dict.fromkeys(chosen, self._setting)
