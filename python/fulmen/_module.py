"""The module that `jit` returns for a module."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fulmen._function import CompiledFunction, Options
from fulmen._generation import Generation, is_from_transformers
from fulmen._wrapping.fully_shard import forward_replaced, innermost_units, is_fully_sharded
from fulmen._wrapping.methods import Methods
from fulmen._wrapping.transformed_modules import convert_state

LAYOUT = "_fulmen_layout"  # The attribute in which `fulmen.distributed` keeps how a model is spread over ranks.


class _CompiledForward:
    """`module.forward`, without the module's hooks, and looked up afresh on each call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.pinned: Callable[..., Any] | None = None
        self.__signature__ = inspect.signature(model.forward)
        self.__name__, self.__doc__ = "forward", model.forward.__doc__

    @property
    def __code__(self) -> types.CodeType:
        return self.__wrapped__.__code__

    @property
    def __wrapped__(self) -> Any:
        return self.model.forward if self.pinned is None else self.pinned

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _Forward:
    """On a compiled module, its compiled `forward`. On its class, a function that passes for the original class's."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._unbound = functools.wraps(original)(lambda self, /, *args, **kwargs: self._forward()(*args, **kwargs))

    def __get__(self, module: "ThunderModule | None", owner: type) -> Any:
        return self._unbound if module is None else module._forward()

    def __set__(self, module: "ThunderModule", value: Any) -> None:
        """Makes it win over a `forward` in the `__dict__`, which is the original's."""
        setattr(module, "forward", value)  # noqa: B010


class ThunderModule(torch.nn.Module):
    """A compiled module. It has no state of its own: attributes and methods are those of the original."""

    __slots__ = (
        "_compiled",
        "_compiled_forward",
        "_compiled_step",
        "_generation",
        "_is_listed",
        "_latest",
        "_methods",
        "_model",
        "_units",
    )
    _model: Any
    _compiled: CompiledFunction
    _compiled_forward: CompiledFunction | None
    _compiled_step: CompiledFunction | None  # Of a pipeline.
    _generation: Generation | None
    _methods: Methods
    _latest: tuple[Generation | Methods | None, int]  # Which of them ran last, and after how many direct calls.
    _is_listed: bool
    _units: dict[torch.nn.Module, CompiledFunction]
    _is_compiled = True
    forward = _Forward(torch.nn.Module.forward)

    def __new__(cls, model: torch.nn.Module, options: Options) -> "ThunderModule":
        return object.__new__(_class_for(model))

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_compiled", CompiledFunction(model, options))
        object.__setattr__(self, "_compiled_forward", None)
        object.__setattr__(self, "_compiled_step", None)
        object.__setattr__(self, "_generation", Generation(options) if is_from_transformers(model) else None)
        object.__setattr__(self, "_methods", Methods(options))
        object.__setattr__(self, "_units", {})
        object.__setattr__(self, "_is_listed", False)
        object.__setattr__(self, "_latest", (None, 0))
        object.__setattr__(self, "__dict__", model.__dict__)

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
        kind = type(original(self))
        return ThunderModule if hasattr(kind, "training_step") else kind

    def _forward(self) -> CompiledFunction:
        compiled = self._compiled_forward or CompiledFunction(_CompiledForward(self._model), self._compiled._options)
        object.__setattr__(self, "_compiled_forward", compiled)
        return compiled

    @property
    def generate(self) -> Any:
        original = self._model.generate
        if self._generation is None:
            return self._with_compiled_calls(original)
        generation = self._generation

        @functools.wraps(original, updated=())
        def generate(*args: Any, **kwargs: Any) -> Any:
            self._note_use(generation)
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

    def _note_use(self, part: Generation | Methods) -> None:
        object.__setattr__(self, "_latest", (part, self._direct_calls()))

    def _compiled_functions(self) -> list[CompiledFunction]:
        """Those that ran last come first."""
        latest, direct_calls = self._latest
        parts = [part for part in (self._generation, self._methods) if part is not None]
        parts.sort(key=lambda part: part is not latest)
        indirect, direct = [each for part in parts for each in part.compiled_functions()], self._directly_compiled()
        return indirect + direct if direct_calls == self._direct_calls() else direct + indirect

    def _with_compiled_calls(self, found: Any) -> Any:
        if type(found) is not types.MethodType or not isinstance(found.__self__, torch.nn.Module):
            return found
        if LAYOUT in vars(self) or is_fully_sharded(self._model):  # Ranks agree only on calls of the whole.
            return found
        return self._methods.bind(self._model, found, lambda: self._note_use(self._methods))

    def __getattr__(self, name: str) -> Any:
        if name in ThunderModule.__slots__:
            raise AttributeError(name)
        return self._with_compiled_calls(getattr(self._model, name))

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
        return _blank, (), (self._model, self._compiled._options)

    def __setstate__(self, state: Any) -> None:
        model, options = state[:2]
        vars(object)["__class__"].__set__(self, _class_for(model))
        ThunderModule.__init__(self, model, options)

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


_classes: weakref.WeakValueDictionary[type, type[ThunderModule]] = weakref.WeakValueDictionary()


def _blank() -> ThunderModule:
    return object.__new__(ThunderModule)


def _class_for(model: torch.nn.Module) -> type[ThunderModule]:
    """It has the names of the original's class, which libraries write into the files that they save."""
    kind = type(original(model))
    if (found := _classes.get(kind)) is None:
        names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        members = {**names, "__slots__": (), "forward": _Forward(kind.forward)}
        found = _classes[kind] = type(kind.__name__, (ThunderModule,), members)
    return found


def original(compiled: Any) -> Any:
    """The module or the function that was compiled. Anything that is not compiled is returned as it is."""
    if isinstance(compiled, ThunderModule):
        return original(compiled._model)
    if isinstance(compiled, CompiledFunction | _CompiledForward):
        return original(compiled.__wrapped__)
    if isinstance(compiled, types.MethodType) and isinstance(compiled.__func__, CompiledFunction):
        return types.MethodType(original(compiled.__func__), compiled.__self__)
    return compiled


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
    if type(fn) is types.MethodType:
        fn = fn.__func__
    if isinstance(fn, ThunderModule):
        return fn._compiled_functions()
    if isinstance(fn, CompiledFunction):
        return [fn]
    raise TypeError(f"expected the result of fulmen.jit or fulmen.compile, not {type(fn).__name__}")
