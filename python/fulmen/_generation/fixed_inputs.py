"""The model's arguments for one token, in buffers whose sizes and addresses stay the same from step to step."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fulmen._generation.fixed_cache import Cursor, FixedLayer, own_part
from fulmen._generation.structure import Unfit, flatten, rebuild
from fulmen._generation.workspace import Place, Workspace, marked

FULL, SLIDING = "full_attention", "sliding_attention"
Windows = tuple[tuple[str, int | None], ...]  # Of each kind of layer.


def logits_agree(got: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype) -> bool:
    is_open = wanted > torch.finfo(torch.float16).min  # Some models rule tokens out themselves.
    got, wanted = got[is_open], wanted[is_open]
    return bool((got - wanted).norm() <= max(4 * torch.finfo(dtype).eps, 1e-3) * (wanted - wanted.mean()).norm())


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    varying: tuple[int, ...]


class InputLayout(NamedTuple):
    tokens: Buffer
    positions: tuple[Buffer, ...]
    mask: Buffer  # It has the capacity.
    states: tuple[Buffer, ...]  # The keys, then the values, of each layer that grows.
    recurrent: tuple[Buffer, ...]  # The other tensors of the decoder's cache.
    constants: tuple[Buffer, ...]
    has_beams: bool
    has_trees: bool
    place: Place


class Form(NamedTuple):
    """All that a step needs to know besides the tensors."""

    tokens_name: str
    position_names: tuple[str, ...]
    mask_name: str | None
    window: int | None  # That the mask must apply, where the model may count on its cache to forget.
    cache_name: str
    own_cache: Any  # A structure around the recurrent tensors.
    others: Any  # A structure around the constants: the other arguments, and any cache of the encoder's states.


class FixedInputs(Workspace):
    form: Form

    def __init__(self, layout: InputLayout) -> None:
        super().__init__(layout)
        self.tokens = self.new(*layout.tokens)
        self.positions = [self.new(*buffer) for buffer in layout.positions]
        self.mask = self.new(*layout.mask)
        self.stacks: list[torch.Tensor] = []
        self.states = self._stacked_states() if layout.has_trees else [self.new(*buffer) for buffer in layout.states]
        self.recurrent = [self.new(*buffer) for buffer in layout.recurrent]
        self.constants = [self.new(*buffer, writable=False) for buffer in layout.constants]
        self.slot = self.new([1])  # Where in the cache the next step writes.
        self.ancestry = self.new(*layout.mask) if layout.has_beams else None

    def _stacked_states(self) -> list[torch.Tensor]:
        """Those of one shape are parts of one tensor, so that a single kernel can move a path in all of them."""
        parts = {}
        for buffer, count in collections.Counter(self.layout.states).items():
            self.stacks.append(self.new([count, *buffer.shape], buffer.dtype, [dim + 1 for dim in buffer.varying]))
            parts[buffer] = iter(self.stacks[-1])
        return [marked(next(parts[buffer]).detach(), buffer.varying) for buffer in self.layout.states]

    def _cursor(self, parents: torch.Tensor | None) -> Cursor:
        """Beams change rows by way of a table, and their keys and values stay where they were written."""
        rows, capacity = self.mask.shape
        if self.ancestry is not None:
            own_rows = torch.arange(rows, device=self.slot.device)[:, None]
            is_new = torch.arange(capacity, device=self.slot.device) >= self.slot
            self.ancestry.copy_(torch.where(is_new, own_rows, self.ancestry[parents]))
        return Cursor(self.slot, capacity, self.ancestry)

    def _attach_states(self, cache: Any, cursor: Cursor) -> list[FixedLayer]:
        layers = [layer for layer in cache.layers if isinstance(layer, FixedLayer)]
        lengths = {False: cursor.capacity}
        for index, layer in enumerate(layers):
            layer.keys, layer.values, layer.cursor = self.states[2 * index], self.states[2 * index + 1], cursor
            # This tells the compiler that the lengths are one symbol.
            length = lengths.setdefault(getattr(layer, "is_sliding", False), layer.keys.shape[2])
            if layer.keys.shape[2] != length or layer.values.shape[2] != length:
                raise Unfit("the layers of its cache differ in length")
        return layers

    def _keep_recurrent(self, cache: Any, layers: list[FixedLayer]) -> None:
        if any(layer.updates != 1 for layer in layers):
            raise Unfit("it does not write each layer of its cache once")
        for layer in layers:
            del layer.keys, layer.values, layer.cursor, layer.updates
        tensors: list[torch.Tensor] = []
        if flatten(cache, tensors) != self.form.own_cache:
            raise Unfit("it keeps more than tensors in its cache")
        for buffer, tensor in zip(self.recurrent, tensors, strict=True):
            if (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                raise Unfit("a state in its cache changes size")
            buffer.copy_(tensor)

    def _call(
        self, model: Callable[..., Any], cursor: Cursor, recurrent: list[torch.Tensor], of_step: dict[str, Any]
    ) -> torch.Tensor:
        cache = rebuild(self.form.own_cache, recurrent)
        layers = self._attach_states(cache, cursor)
        arguments = rebuild(self.form.others, self.constants)
        whole = arguments.setdefault(self.form.cache_name, cache)
        if whole is not cache:
            whole.self_attention_cache = cache
        if "logits_to_keep" in arguments:
            arguments["logits_to_keep"] = len(cursor.slot)
        logits = model(**arguments, **of_step, return_dict=True).logits
        self._keep_recurrent(own_part(whole), layers)
        return logits

    def run(self, model: Callable[..., Any], parents: torch.Tensor | None) -> torch.Tensor:
        """The logits of the next token. Each beam first becomes a copy of the row that `parents` names."""
        form, cursor = self.form, self._cursor(parents)
        # A step that is refused halfway must leave these as they were.
        recurrent = [state.clone() if parents is None else state[parents] for state in self.recurrent]
        arguments = {form.tokens_name: self.tokens, **dict(zip(form.position_names, self.positions, strict=True))}
        if form.mask_name is not None:
            age = self.slot - torch.arange(cursor.capacity, device=self.slot.device)
            is_visible = age >= 0  # Not every decoder is causal.
            if form.window is not None:
                is_visible = is_visible & (age < form.window)
            arguments[form.mask_name] = self.mask * is_visible
        return self._call(model, cursor, recurrent, arguments)[:, -1].float()

    def _tree_mask(self, ancestors: torch.Tensor, window: int | None) -> torch.Tensor:
        capacity, depths = self.mask.shape[1], ancestors.sum(1) - 1
        start = 0 if window is None else capacity - min(state.shape[2] for state in self.states)
        ahead = torch.arange(start, capacity, device=self.slot.device) - self.slot
        node = ahead.clamp(0, len(ancestors) - 1)
        is_visible = torch.where(ahead < 0, self.mask[:, start:] != 0, ancestors[:, node] & (ahead == node))
        if window is not None:
            is_visible = is_visible & (depths[:, None] - torch.where(ahead < 0, ahead, depths[node]) < window)
        return is_visible[None, None]

    def run_tree(self, model: Any, tokens: torch.Tensor, ancestors: torch.Tensor, windows: Windows) -> torch.Tensor:
        """The logits after each node of a tree that continues the only row. They take the cache's next places."""
        form, depths = self.form, ancestors.sum(1) - 1
        masks = {kind: self._tree_mask(ancestors, window) for kind, window in windows}
        if model.config._attn_implementation == "eager":
            lowest = torch.finfo(model.dtype).min
            masks = {kind: torch.where(mask, 0.0, lowest).to(model.dtype) for kind, mask in masks.items()}
        arguments = {form.tokens_name: tokens[None], str(form.mask_name): masks[windows[0][0]]}
        arguments |= {name: each + depths for name, each in zip(form.position_names, self.positions, strict=True)}
        by_kind = {str(form.mask_name): masks} if len(masks) > 1 else {}
        cursor = Cursor(self.slot + torch.arange(len(tokens), device=tokens.device), self.mask.shape[1], None)
        return self._call(model, cursor, [], arguments | by_kind)[0].float()

    def keep_path(self, path: torch.Tensor, count: torch.Tensor, nodes: int, next_token: torch.Tensor) -> None:
        """Of the tree that was read, moves the first `count` nodes of `path` together, and clears the other places."""
        place = torch.arange(nodes, device=path.device)
        source, is_kept = path[place.clamp(max=len(path) - 1)], (place < count)[:, None]
        for stack in self.stacks:
            first = self.slot - (self.mask.shape[1] - stack.shape[3])
            stack.index_copy_(3, first + place, torch.where(is_kept, stack.index_select(3, first + source), 0))
        self.tokens.copy_(torch.where(count > 0, next_token, self.tokens))
        for counter in (*self.positions, self.slot):
            counter.add_(count)

    def advance(self, chosen: torch.Tensor, goes_on: torch.Tensor) -> None:
        """A step that was launched after the end repeats the last one, so it meets no index that eager would not."""
        self.tokens.copy_(torch.where(goes_on, chosen[:, None], self.tokens))
        for counter in (*self.positions, self.slot):
            counter.add_(goes_on)
