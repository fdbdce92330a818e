"""Moves the arguments that transformers has prepared, with their cache, into fixed buffers, and the cache back."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from fulmen._generation import fixed_cache
from fulmen._generation.fixed_inputs import Buffer, FixedInputs, Form, InputLayout
from fulmen._generation.lengths import cache_name
from fulmen._generation.model_inputs import ModelInputs, is_position
from fulmen._generation.structure import Unfit, Withheld, flatten
from fulmen._generation.workspace import LARGEST_CONSTANT_BATCH, Place, WorkspacePool, capacity_for, rounded_length


class _Arguments(NamedTuple):
    """A step's arguments, by the part that they play."""

    tokens: torch.Tensor
    positions: dict[str, torch.Tensor]
    mask: torch.Tensor | None
    cache: Any
    others: dict[str, Any]


def _sort(arguments: Mapping[str, Any], inputs: ModelInputs) -> _Arguments:
    others = dict(arguments)
    tokens, mask = others.pop(inputs.tokens_name, None), others.pop(inputs.mask_name, None)
    cache = others.pop(cache_name(others), None)
    if not isinstance(tokens, torch.Tensor) or tokens.shape[1:] != (1,) or cache is not inputs.cache:
        raise Unfit("it is not given one token and its cache")
    if mask is not None and (not isinstance(mask, torch.Tensor) or mask.ndim != 2 or len(mask) != len(tokens)):
        raise Unfit("its mask is not a row for each sequence")
    tensors = [name for name, value in others.items() if isinstance(value, torch.Tensor)]
    positions = {name: others.pop(name) for name in tensors if is_position(name)}
    if any(position.shape[-1:] != (1,) for position in positions.values()):
        raise Unfit("it is given more than one position")
    for name in set(tensors).difference(positions):
        grows = name in inputs.changing and others[name].shape[-1:] != (1,)
        if grows or others[name].device != tokens.device:
            others[name] = Withheld
    return _Arguments(tokens, positions, mask, cache, others)


def _copy_all(buffers: Iterable[torch.Tensor], tensors: Iterable[torch.Tensor]) -> None:
    if buffers := list(buffers):
        torch._foreach_copy_(buffers, list(tensors))


class CacheLoan:
    """Until `give_back`, the cache has no keys and values, and its recurrent states are out of date."""

    def __init__(
        self, arguments: Mapping[str, Any], inputs: ModelInputs, tokens_left: int, has_beams: bool, has_trees: bool
    ) -> None:
        """Changes nothing yet."""
        self._inputs, self._given = inputs, _sort(arguments, inputs)
        tokens, positions, mask, cache, others = self._given
        if not fixed_cache.is_dynamic(cache):
            raise Unfit("its cache is of an unknown kind")
        own = fixed_cache.own_part(cache)
        self.layers = [layer for layer in own.layers if fixed_cache.length_of(layer)]
        self._windows = [window for layer in self.layers if (window := fixed_cache.window_of(layer))]
        lengths = {fixed_cache.length_of(layer) for layer in self.layers}
        lengths |= set() if mask is None else {mask.shape[1] - 1}
        if len(lengths) > 1:
            raise Unfit("its mask and the layers of its cache differ in length")
        self.length = max(lengths, default=0)
        self._is_bounded = bool(lengths)
        self.capacity = capacity_for(self.length, tokens_left if lengths else 1, tokens.device)
        self._rows = len(tokens) if len(tokens) > LARGEST_CONSTANT_BATCH and not has_beams else None

        fixed = copy.copy(own)
        fixed.layers = [fixed_cache.as_fixed(each) if each in self.layers else each for each in own.layers]
        self._recurrent: list[torch.Tensor] = []
        self._constants: list[torch.Tensor] = []
        self._own_form = flatten(others, self._constants)
        if own is not cache:
            others = others | {cache_name(arguments): copy.copy(cache)}
            others[cache_name(arguments)].self_attention_cache = None
        self._constants.clear()
        has_mask = mask is not None or (inputs.takes_mask and bool(self.layers))
        self.form = Form(
            inputs.tokens_name,
            tuple(positions),
            inputs.mask_name if has_mask else None,
            max(self._windows) if self._windows and not inputs.has_masks_by_layer() else None,
            cache_name(arguments),
            flatten(fixed, self._recurrent),
            flatten(others, self._constants),
        )
        self._has_beams, self._has_trees = has_beams, has_trees
        self._layout = self._plan()
        # Otherwise the steps count the positions and extend the mask themselves.
        self._has_changing_inputs = any(
            name in inputs.changing and isinstance(value, torch.Tensor) for name, value in others.items()
        )
        self.needs_host = inputs.is_prepared_by_model or self._has_changing_inputs

    @property
    def is_full(self) -> bool:
        return self._is_bounded and self.length == self.capacity

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def _buffer(self, tensor: torch.Tensor, lengths: dict[int, int] | None = None, row_dim: int = 0) -> Buffer:
        if type(tensor) is not torch.Tensor or tensor.device != self._given.tokens.device:
            raise Unfit("one of its arguments is not a plain tensor on the device of the tokens")
        lengths = lengths or {}
        shape = tuple(lengths.get(dim, size) for dim, size in enumerate(tensor.shape))
        has_rows = 0 <= row_dim < len(shape) and shape[row_dim] == self._rows
        return Buffer(shape, tensor.dtype, (*lengths, row_dim) if has_rows else tuple(lengths))

    def _source_padding(self) -> dict[int, dict[int, int]]:
        """The encoder's tensors, by id, with the sizes that let sources of similar lengths share a CUDA graph."""
        _, _, _, cache, others = self._given
        mask: Any = others.get("attention_mask")
        encoded = others.get("encoder_outputs")
        if fixed_cache.own_part(cache) is cache or getattr(mask, "ndim", 0) != 2 or not encoded:
            return {}
        states = [state for layer in cache.cross_attention_cache.layers for state in (layer.keys, layer.values)]
        dims = [(mask, 1), (encoded[0], 1), *((state, 2) for state in states)]
        if any(getattr(tensor, "ndim", 0) <= dim or tensor.shape[dim] != mask.shape[1] for tensor, dim in dims):
            return {}
        # With nothing to attend to, attention would spread over the padding too.
        if len(dims) != len(self._constants) or not mask.any(1).all():
            return {}
        return {id(tensor): {dim: rounded_length(mask.shape[1])} for tensor, dim in dims}

    def _plan(self) -> InputLayout:
        tokens, positions, mask, _, _ = self._given
        sliding = min(self.capacity, rounded_length(max(self._windows, default=0) + self.capacity - self.length))
        padding = self._source_padding()
        if self._has_beams and any(state.shape[:1] != tokens.shape[:1] for state in self._recurrent):
            raise Unfit("a state in its cache has no row for each beam")
        return InputLayout(
            self._buffer(tokens),
            tuple(self._buffer(position, row_dim=position.ndim - 2) for position in positions.values()),
            self._buffer(tokens if mask is None else mask, {1: self.capacity})._replace(dtype=torch.int64),
            tuple(
                self._buffer(state, {2: sliding if layer.is_sliding else self.capacity})
                for layer in self.layers
                for state in (layer.keys, layer.values)
            ),
            tuple(self._buffer(state) for state in self._recurrent),
            tuple(self._buffer(constant, padding.get(id(constant))) for constant in self._constants),
            self._has_beams,
            self._has_trees,
            Place.current(tokens.device),
        )

    def _held(self, buffer: torch.Tensor, count: int) -> torch.Tensor:
        """The last `count` positions that have been written."""
        return buffer.narrow(2, self.length - count - (self.capacity - buffer.shape[2]), count)

    def oversized_copy(self) -> FixedInputs:
        """In place of `begin`. A model that takes the capacity for the length goes clearly wrong on this."""
        self.capacity *= 2
        return self._fill(FixedInputs(self._plan()))

    def _fill(self, workspace: FixedInputs) -> FixedInputs:
        tokens, positions, mask, _, _ = self._given
        workspace.form = self.form
        states = [state for layer in self.layers for state in (layer.keys, layer.values)]
        padded = [(mine, given) for mine, given in zip(workspace.constants, self._constants, strict=True)]
        # Masking does not hide a NaN that an earlier call left.
        if stale := workspace.states + [mine for mine, given in padded if mine.shape != given.shape]:
            torch._foreach_zero_(stale)
        held = [self._held(mine, given.shape[2]) for mine, given in zip(workspace.states, states, strict=True)]
        _copy_all(held, states)
        _copy_all((mine[tuple(map(slice, given.shape))] for mine, given in padded), self._constants)
        _copy_all(workspace.recurrent, self._recurrent)
        _copy_all([workspace.tokens, *workspace.positions], [tokens, *positions.values()])
        workspace.mask.fill_(1)  # Each step hides the positions that are yet to come.
        if mask is not None:
            workspace.mask[:, : mask.shape[1]] = mask
        workspace.slot.fill_(self.length)
        if workspace.ancestry is not None:
            workspace.ancestry.copy_(torch.arange(len(tokens), device=tokens.device)[:, None])
        return workspace

    def begin(self, pool: WorkspacePool) -> None:
        self.workspace = self._fill(pool.take(FixedInputs, self._layout))
        for layer in self.layers:
            fixed_cache.lend(layer, lambda *args, **kwargs: self.length)

    def load(self, arguments: Mapping[str, Any], goes_on: torch.Tensor) -> None:
        """Takes a later step's arguments, which must have the form of the first's."""
        if self._inputs.is_prepared_as_usual and not self._has_changing_inputs:
            return
        workspace, (tokens, positions, mask, _, others) = self.workspace, _sort(arguments, self._inputs)
        constants: list[torch.Tensor] = []
        if flatten(others, constants) != self._own_form or tuple(positions) != self.form.position_names:
            raise Unfit("its arguments have changed")
        if (mask is None) != (self._given.mask is None) or (mask is not None and mask.shape[1] != self.length + 1):
            raise Unfit("its mask does not grow by one token")
        pairs = [(workspace.tokens, tokens), *zip(workspace.positions, positions.values(), strict=True)]
        for index, constant in enumerate(constants):
            if constant is not self._constants[index]:
                pairs.append((workspace.constants[index], constant))
        if any((mine.shape, mine.dtype, mine.device) != (new.shape, new.dtype, new.device) for mine, new in pairs):
            raise Unfit("an argument has changed its size")
        self._constants[: len(constants)] = constants
        for mine, new in pairs:
            torch.where(goes_on[0], new, mine, out=mine)
        if mask is not None:
            workspace.mask[:, : mask.shape[1]] = mask

    def give_back(self, copies: bool = True) -> None:
        """Without `copies`, the cache goes on to refer to the workspace."""
        workspace = self.workspace
        for index, layer in enumerate(self.layers):
            count = min(self.length, (fixed_cache.window_of(layer) or self.length + 1) - 1)
            states = workspace.states[2 * index : 2 * index + 2]
            if workspace.ancestry is not None:
                states = [fixed_cache.of_ancestors(state, workspace.ancestry) for state in states]
            keys, values = (
                self._held(state, count).clone() if copies else self._held(state, count) for state in states
            )
            fixed_cache.restore(layer, keys, values, self.length)
        _copy_all(self._recurrent, workspace.recurrent)
