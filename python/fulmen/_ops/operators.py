"""What an operator's schema and tags say, and what they leave out."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fulmen._ops import primitives
from fulmen._ops.decompositions import DECOMPOSITIONS
from fulmen._ops.symbolic_composites import symbolic_decomposition
from fulmen._pytorch import private, settings
from fulmen._pytorch.private import DispatchKey
from fulmen._pytorch.trees import leaves, map_leaves

# These update running statistics without saying so in their schemas.
_HIDDEN_MUTATION = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}

# These depend on what a trace does not keep: storage, streams and pinning.
_NEEDS_REAL_TENSORS = {
    "as_strided",
    "as_strided_copy",
    "as_strided_scatter",
    "_efficientzerotensor",
    "is_set_to",
    "is_pinned",
    "_pin_memory",
    "record_stream",
    "sym_storage_offset",
    "mkldnn_rnn_layer",  # It keeps what its backward needs only while autograd is on.
}

# An operator raises on some values if it has a tensor argument of such a name, or is one of those below.
_CHECKED_ARGUMENTS = {"index", "indices", "target", "targets", "offsets", "repeats", "sorter", "pivots", "lengths"}
_CHECKS_VALUES = {
    *("div", "floor_divide", "fmod", "remainder"),  # By an integer zero.
    *("binary_cross_entropy", "histc", "histogram", "cholesky", "cholesky_inverse"),
    *("_linalg_eigh", "_linalg_eigvals", "_linalg_svd", "linalg_eig", "linalg_pinv"),
}

_SPARSE_FLAGS = ("sparse", "sparse_grad")

_OUT_OF_PLACE = {
    "aten::pow_.Scalar": "aten::pow.Tensor_Scalar",
    "aten::pow_.Tensor": "aten::pow.Tensor_Tensor",
    "aten::floor_divide_.Tensor": "aten::floor_divide",
    "aten::transpose_": "aten::transpose.int",
}

# Quicker to call than their overloads.
_BUILTINS: dict[str, Any] = {
    "aten::mm": torch.mm,
    "aten::bmm": torch.bmm,
    "aten::addmm": torch.addmm,
    "aten::linear": torch.nn.functional.linear,
}


def _writes(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


class Facts:
    def __init__(self, overload: Any) -> None:
        schema = private.schema_of(overload)
        namespace, self.name = schema.name.split("::")
        is_aten = namespace == "aten"
        self.overload_name = schema.overload_name or "default"
        self.target = schema.name + (f".{schema.overload_name}" if schema.overload_name else "")
        self.module = "ltorch" if is_aten else f"torch.ops.{namespace}"
        self._overload = overload
        self.written = [(i, arg.name) for i, arg in enumerate(schema.arguments) if _writes(arg)]
        self._dropout = next((i for i, arg in enumerate(schema.arguments) if arg.name == "dropout_p"), None)
        self._sparse = [(i, arg.name) for i, arg in enumerate(schema.arguments) if arg.name in _SPARSE_FLAGS]
        returns = [str(result.type) for result in schema.returns]

        self.returns_tuple = len(returns) > 1
        self.returns_list = returns == ["List[Tensor]"]
        self.mutates = bool(self.written) or (is_aten and self.name in _HIDDEN_MUTATION)
        self.updates_first_argument = [i for i, _ in self.written] == [0] and returns == ["Tensor"]
        self.changes_metadata = torch.Tag.inplace_view in overload.tags
        self.aliases = not self.mutates and any(result.alias_info is not None for result in schema.returns)
        has_own_layout = self.mutates or self.name in ("clone", "masked_fill", "mvlgamma")
        self.is_elementwise = is_aten and torch.Tag.pointwise in overload.tags and not has_own_layout
        self.may_be_random = torch.Tag.nondeterministic_seeded in overload.tags
        tensors = {arg.name for arg in schema.arguments if "Tensor" in str(arg.type)}
        self.checks_values = bool(tensors & _CHECKED_ARGUMENTS) or self.name.removesuffix("_") in _CHECKS_VALUES
        self.leaves_memory_unset = is_aten and self.name in ("empty", "empty_like", "new_empty")
        self.draws_by_alignment = self.target == "aten::native_dropout"
        self.settings = settings.read_while_recording(self.name) if is_aten else ()
        # Nothing says that a custom operator is pure.
        self.is_external = not is_aten or not (returns or self.mutates)
        if is_aten:
            self.must_run_eagerly = self.name in _HIDDEN_MUTATION or self.name in _NEEDS_REAL_TENSORS
        else:
            self.must_run_eagerly = any("Tensor" not in kind for kind in returns)
        self.reads_values = torch.Tag.data_dependent_output in overload.tags
        self.has_unknown_sizes = torch.Tag.dynamic_output_shape in overload.tags or not is_aten
        self.must_run_eagerly |= self.reads_values

        pure_name = self.target.replace(self.name, self.name.removesuffix("_"), 1)
        self.out_of_place_target = _OUT_OF_PLACE.get(self.target, pure_name) if self.name.endswith("_") else ""
        self.function = self._run_on_copies if self.written else resolve(self.target)
        self.decomposition = DECOMPOSITIONS.get(self.target) or self._composite_kernel()
        self.symbolic_decomposition = symbolic_decomposition(self.target)

    def _has_kernel(self, key: Any) -> bool:
        return bool(private.has_any_kernel(self.target) and private.has_kernel(self.target, key))

    def _composite_kernel(self) -> Any:
        direct = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
        if not self._has_kernel(DispatchKey.CompositeImplicitAutograd) or any(map(self._has_kernel, direct)):
            return None
        return private.composite_kernel(self._overload)

    def has_autocast_rule(self, args: Any) -> bool:
        is_cuda = any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves(args))
        return self._has_kernel(DispatchKey.AutocastCUDA if is_cuda else DispatchKey.AutocastCPU)

    def is_random(self, args: Any) -> bool:
        if self.may_be_random and self._dropout is not None:
            return self._dropout < len(args) and bool(args[self._dropout] != 0)
        return self.may_be_random

    def has_sparse_gradient(self, args: Any, kwargs: Any) -> bool:
        return any((args[i] if i < len(args) else kwargs.get(name)) is True for i, name in self._sparse)

    def mutated(self, args: Any, kwargs: Any) -> list[Any]:
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]

    def _run_on_copies(self, /, *given: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        args = list(given)
        copies = map_leaves(lambda tensor: None if tensor is None else tensor.clone(), self.mutated(args, kwargs))
        for (i, name), copy in zip(self.written, copies, strict=True):
            if i < len(args):
                args[i] = copy
            elif name in kwargs:
                kwargs[name] = copy
        return copies, self._overload(*args, **kwargs)


describe_operator = functools.cache(Facts)


def overload_of(target: str) -> Any:
    namespace, _, rest = target.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def resolve(target: str) -> Callable[..., Any]:
    function: Callable[..., Any] = _BUILTINS.get(target) or private.unwrapped(overload_of(target))
    return function


@functools.cache
def positional_defaults(target: str) -> tuple[Any, ...]:
    return tuple(arg.default_value for arg in private.schema_of(overload_of(target)).arguments if not arg.kwarg_only)


@functools.cache
def scalar_function(source: str) -> Any:
    """The lambda that a sub-trace prints as."""
    return eval(source, {"prims": primitives, "torch": torch})


def primitive(name: str) -> Any:
    return getattr(primitives, name)
