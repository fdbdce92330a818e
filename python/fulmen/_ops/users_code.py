"""What the extension needs in order to record and run operators that users define."""

from typing import Any, NoReturn

import torch

from fulmen import _C
from fulmen._errors import TransformError
from fulmen._pytorch import private
from fulmen._pytorch.trees import leaves, map_leaves


class TraceableCallable:
    """The tracer calls its instances on proxies, as it does PyTorch's operators."""


def call_operator(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator._apply(*args, **kwargs)


def owned(results: Any, operands: Any) -> Any:
    """Compiled code takes each result of an operator to have memory of its own."""
    taken = {x.untyped_storage().data_ptr() for x in leaves(operands) if isinstance(x, torch.Tensor)}

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        address = leaf.untyped_storage().data_ptr()
        is_shared = address in taken
        taken.add(address)
        return leaf.clone() if is_shared else leaf

    return map_leaves(own, results)


def keep_alive(outputs: list[Any], owner: Any) -> None:
    """Backward is compiled later, by transforms that the compiled code refers to only weakly."""
    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.metadata["fulmen"] = owner()


def reject_call(editor: Any, name: str, function: Any, args: Any, kwargs: Any) -> NoReturn:
    """Says why a call could not be recorded, in PyTorch's words if it has any."""
    shown = map_leaves(lambda leaf: editor.annotation(leaf) if isinstance(leaf, _C.Value) else leaf, (args, kwargs))
    call = f"`{name}` on {', '.join(map(str, leaves(shown)))}"

    def example(leaf: Any) -> Any:
        if isinstance(leaf, _C.Value):
            return torch.empty([_current(size) for size in editor.sizes(leaf)], dtype=leaf.dtype, device="meta")
        return leaf.to("meta") if isinstance(leaf, torch.Tensor) else _current(leaf)

    try:
        with private.DisableTorchFunction():  # A user's kernel must not get tensors without memory.
            args, kwargs = map_leaves(example, (args, kwargs))
            if function is not call_operator and getattr(getattr(function, "__self__", None), "executor", None) is None:
                function(*args, **kwargs)
    except Exception as error:
        raise TransformError(f"cannot call {call}: {error}") from error
    raise TransformError(f"cannot put {call} in a trace: it reads values, writes in place, or has wrong arguments")


def _current(number: Any) -> Any:
    return int(number) if isinstance(number, torch.SymInt) else number
