"""Giving values to a divided model that was built on the meta device, with one module whole at a time."""

import torch

from fulmen.distributed._layout import Layout
from fulmen.distributed._weight import Weight, local
from fulmen.transforms.materialization import is_marked, marked_like, reset_modules


def check_initializable(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        has_meta = any(x.is_meta for x in (*module.parameters(False), *module.buffers(False)))
        resets = any(hasattr(module, method) for method in ("reset_parameters", "_reset_parameters"))
        if has_meta and not resets and not hasattr(model, "_init_weights"):
            raise ValueError(_cannot_initialize(name or "the model"))


def _cannot_initialize(name: str) -> str:
    return (
        f"{name} is on the meta device, and no `reset_parameters` gives it values; "
        'define that, or pass device="meta", call to_empty() and load a checkpoint'
    )


def leave_meta_device(layout: Layout, device: torch.device) -> None:
    made: list[Weight] = []
    for prefix, module in layout.model.named_modules():
        weights = {key: layout.weight_at(module, key) for key in module._parameters}
        buffers = [key for key, buffer in module._buffers.items() if buffer is not None and buffer.is_meta]
        new = {key: w for key, w in weights.items() if w is not None and w.is_held and w.parameter.is_meta}
        if not new and not buffers:
            continue
        parts = dict(module._parameters.items())
        wholes = {
            key: torch.nn.Parameter(marked_like(torch.empty(w.shape, dtype=w.parameter.dtype, device="meta"), device))
            for key, w in weights.items()
            if w is not None
        }
        module._parameters.update(wholes)
        for key in buffers:
            module._buffers[key] = marked_like(module.get_buffer(key), device)
        try:
            with torch.no_grad(), device:
                reset_modules(layout.model, [module])
        finally:
            module._parameters.update(parts)
        for key in (*new, *buffers):
            if is_marked(wholes[key] if key in new else module.get_buffer(key)):
                raise ValueError(_cannot_initialize(f"{prefix}.{key}" if prefix else key))
        for key, weight in new.items():
            weight.hold(weight.own_part(wholes[key].detach()).clone())
            made.append(weight)
    for weight in made:
        copies = [channel for channel, dim in weight.cuts if dim is None]
        for channel in copies + [layout.channels[each] for each in ("ddp",) if each in layout.channels]:
            channel.broadcast(local(weight.parameter), 0)
    layout.note_new_leaves()
