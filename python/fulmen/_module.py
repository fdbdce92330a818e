"""The module that `jit` returns for a module."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fulmen._fully_shard import forward_replaced, innermost_units, is_fully_sharded
from fulmen._function import CompiledFunction, Options
from fulmen._generation import Generation
from fulmen._transformed_modules import convert_state

LAYOUT = "_fulmen_layout"  # The attribute in which `fulmen.distributed` keeps how a model is spread over ranks.


class _CompiledForward:
    """`module.forward`, without the module's hooks, and looked up afresh on each call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.pinned: Callable[..., Any] | None = None
        self.__signature__ = inspect.signature(model.forward)

    @property
    def __wrapped__(self) -> Any:
        return self.model.forward if self.pinned is None else self.pinned

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class ThunderModule(torch.nn.Module):
    """A compiled module. It has no state of its own: attributes and methods are those of the original."""

    __slots__ = (
        "_calls_before_generation",
        "_compiled",
        "_compiled_forward",
        "_compiled_step",
        "_generation",
        "_is_listed",
        "_model",
        "_units",
    )
    _model: Any
    _compiled: CompiledFunction
    _compiled_forward: CompiledFunction | None
    _compiled_step: CompiledFunction | None  # Of a pipeline.
    _generation: Generation | None
    _calls_before_generation: int
    _is_listed: bool
    _units: dict[torch.nn.Module, CompiledFunction]

    def __init__(self, model: torch.nn.Module, options: Options, compiles_generate: bool = False) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_compiled", CompiledFunction(model, options))
        object.__setattr__(self, "_compiled_forward", None)
        object.__setattr__(self, "_compiled_step", None)
        object.__setattr__(self, "_generation", None)
        object.__setattr__(self, "_units", {})
        object.__setattr__(self, "_is_listed", False)
        object.__setattr__(self, "_calls_before_generation", 0)
        object.__setattr__(self, "__dict__", model.__dict__)
        if compiles_generate:
            self._compile_generate()

    def _compile_generate(self) -> None:
        object.__setattr__(self, "_generation", Generation(self._compiled._options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_fully_sharded(self._model):
            return self._call_around_hooks(args, kwargs)
        return self._compiled(*args, **kwargs)

    def _call_around_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch's `fully_shard` needs its hooks run for real, so each of its innermost units is compiled alone."""
        with contextlib.ExitStack() as stack:
            for unit in innermost_units(self._model):
                if isinstance(unit, ThunderModule):
                    continue
                if unit not in self._units:
                    self._units[unit] = CompiledFunction(unit.forward, self._compiled._options)
                stack.enter_context(forward_replaced(unit, self._units[unit]))
            return self._model(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Trainers decide by a model's class what to feed it and how to save it.

        A class that brings its own `training_step` is not shown, or a trainer would run that, and nothing compiled.
        """
        kind = type(self._model)
        return ThunderModule if hasattr(kind, "training_step") else kind

    @property
    def forward(self) -> CompiledFunction:  # type: ignore[override]
        compiled = self._compiled_forward or CompiledFunction(_CompiledForward(self._model), self._compiled._options)
        object.__setattr__(self, "_compiled_forward", compiled)
        return compiled

    @property
    def generate(self) -> Any:
        original = self._model.generate
        if self._generation is None:
            return original
        generation = self._generation

        @functools.wraps(original, updated=())
        def generate(*args: Any, **kwargs: Any) -> Any:
            object.__setattr__(self, "_calls_before_generation", self._direct_calls())
            return generation.bind(self._model, original)(*args, **kwargs)

        return generate

    def original_state_dict(self) -> dict[str, Any]:
        """The weights in the form that they had before the transforms."""
        transforms = self._compiled._options.transforms[::-1]
        state = vars(self)[LAYOUT].whole_state() if LAYOUT in vars(self) else self.state_dict()
        return convert_state(self, state, transforms, "reverse_transform_state_dict_for_submodule")

    def load_original_state_dict(self, state_dict: Mapping[str, Any]) -> Any:
        """Load weights that were saved from the model as it was before the transforms."""
        transforms = self._compiled._options.transforms
        state = convert_state(self, state_dict, transforms, "transform_state_dict_for_submodule")
        return self.load_state_dict(vars(self)[LAYOUT].own_state(state) if LAYOUT in vars(self) else state)

    def no_sync(self) -> Any:
        """A context in which replicas keep their gradients to themselves. They average them once, when it ends."""
        if LAYOUT in vars(self):
            return vars(self)[LAYOUT].no_sync()
        return getattr(self._model, "no_sync", contextlib.nullcontext)()

    def _directly_compiled(self) -> list[CompiledFunction]:
        every = (self._compiled_step, self._compiled, self._compiled_forward, *self._units.values())
        return [compiled for compiled in every if compiled is not None]

    def _direct_calls(self) -> int:
        return sum(compiled._hits + compiled._misses for compiled in self._directly_compiled())

    def _compiled_functions(self) -> list[CompiledFunction]:
        """Those of `generate` come first if it was the last to be called."""
        direct = self._directly_compiled()
        generating = self._generation.compiled_functions() if self._generation else []
        return generating + direct if self._calls_before_generation == self._direct_calls() else direct + generating

    def __getattr__(self, name: str) -> Any:
        if name in ThunderModule.__slots__:
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            value = self._replace_forward(value)
        setattr(self._model, name, value)
        if name == "__class__" and is_fully_sharded(self._model):
            object.__setattr__(self, "_is_listed", True)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """`fully_shard` looks for the very object that it was given. Otherwise the original stands in the list."""
        for name, module in self._model.named_modules(*args, **kwargs):
            yield name, self if self._is_listed and module is self._model else module

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[torch.nn.Module]:
        return (module for _, module in self.named_modules(*args, **kwargs))

    def _replace_forward(self, new: Any) -> Any:
        """The new one may call the compiled old one, as Accelerate's does under mixed precision."""
        if self._compiled_forward is not None:
            old: Any = self._compiled_forward.__wrapped__
            old.pinned = old.__wrapped__
            object.__setattr__(self, "_compiled_forward", None)
        # Accelerate puts the old one back as if it were a plain function.
        restored = getattr(getattr(new, "__func__", None), "__wrapped__", None)
        return restored.__wrapped__ if isinstance(restored, _CompiledForward) else new

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __dir__(self) -> list[str]:
        return dir(self._model)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """As state, and not as arguments, since a transform among the options may refer back to this module."""
        return _blank, (), (self._model, self._compiled._options, self._generation is not None)

    def __setstate__(self, state: Any) -> None:
        ThunderModule.__init__(self, *state)

    def __repr__(self) -> str:
        return f"ThunderModule({self._model!r})"

    def __bool__(self) -> bool:
        return bool(self._model)

    def __len__(self) -> int:
        return len(self._model)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._model)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]


def _blank() -> ThunderModule:
    return object.__new__(ThunderModule)


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.nn.Module, name))
    def method(self: ThunderModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._model, name)(*args, **kwargs)
        return self if result is self._model else result

    return method


# The original's class may override any of these.
for _name, _member in vars(torch.nn.Module).items():
    if inspect.isfunction(_member) and not _name.startswith("__") and _name not in vars(ThunderModule):
        setattr(ThunderModule, _name, _delegate(_name))
ThunderModule.__module__ = "fulmen"


def compiled_functions(fn: object) -> list[CompiledFunction]:
    if isinstance(fn, types.MethodType):
        fn = fn.__func__
    if isinstance(fn, ThunderModule):
        return fn._compiled_functions()
    if isinstance(fn, CompiledFunction):
        return [fn]
    raise TypeError(f"expected the result of fulmen.jit or fulmen.compile, not {type(fn).__name__}")
