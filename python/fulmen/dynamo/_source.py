"""An FX graph as Python source, with a function for each of its subgraphs."""

import builtins
import functools
import math
import operator
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fulmen._pytorch import private
from fulmen.dynamo import _higher_order

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = Path(torch.__file__).parent
_FUNCTION_KEYWORDS = {"non_differentiable_idx", "saved_for_backward_idx"}


def user_line(node: fx.Node) -> tuple[str, int] | None:
    """The innermost line outside torch, if there is one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    outside = [frame for frame in frames if not Path(frame[0]).is_relative_to(_TORCH_FOLDER)]
    return (outside or frames or [None])[-1]  # type: ignore[list-item]


@functools.cache
def _caller_at(file: str, line: int) -> Callable[..., Any]:
    """A function that makes a call as if from that line, which traces, warnings and tracebacks then name."""
    code = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__
    return types.FunctionType(code.replace(co_filename=file, co_firstlineno=line), {"__name__": "<graph>"})


def _import_path(target: Any) -> tuple[str, str] | None:
    """A module to import, and an expression that then gives `target`."""
    if isinstance(target, private.OpOverload | private.OpOverloadPacket):
        return "torch", f"torch.ops.{target}"
    name = getattr(target, "__name__", "")
    if isinstance(target, private.HigherOrderOperator):
        return "torch", f"torch.ops.higher_order.{name}"
    for module in (builtins, operator, torch, sys.modules.get(getattr(target, "__module__", None) or "")):
        if module is not None and module.__name__ != "__main__" and getattr(module, name, None) is target:
            return module.__name__, name if module is builtins else f"{module.__name__}.{name}"
    return None


def _context_of(module: fx.GraphModule, checkpoint: Any) -> dict[str, Any]:
    """Dynamo moves a checkpoint's `context_fn` from the call to the region's graph."""
    context = operator.attrgetter(checkpoint.args[0].target)(module).meta.get("_checkpoint_context_fn")
    return {} if context is None else {"context_fn": context}


class GraphSource:
    """Defines `graph`. It expects the names in `constants`, and `compile_backward` for custom autograd functions.

    Args:
        sizes: for some integer inputs, the tensor input and the dimension that they are read from instead.
        calls_from_user_lines: whether each call goes through a function that claims the user's line.
    """

    def __init__(
        self, module: fx.GraphModule, sizes: dict[fx.Node, tuple[fx.Node, int]], calls_from_user_lines: bool
    ) -> None:
        self.constants: dict[str, Any] = {}
        self._modules = {"torch"}
        self._definitions: list[str] = []
        self._names: dict[int, str] = {}
        self._sizes = sizes
        self._calls_from_user_lines = calls_from_user_lines
        self._define(module, "graph")

    @property
    def imports(self) -> str:
        return "".join(f"import {module}\n" for module in sorted(self._modules - {"builtins"}))

    @property
    def definitions(self) -> str:
        return "\n\n".join(self._definitions)

    def _define(self, module: fx.GraphModule, name: str) -> None:
        nodes = list(module.graph.nodes)
        last_user = {operand: node for node in nodes for operand in node.all_input_nodes}
        parameters = [node.name for node in nodes if node.op == "placeholder" and node not in self._sizes]
        lines = [f"{size.name} = {x.name}.size({dim})" for size, (x, dim) in self._sizes.items() if size in last_user]
        for node in nodes:
            if node.op == "output":
                lines.append(f"return {self._spell(node.args[0])}")
            elif node.op != "placeholder":
                value = self._expression(module, node)
                place = user_line(node)
                comment = f"  # {Path(place[0]).name!r}, line {place[1]}" if place else ""
                lines.append(f"{node.name} = {value}{comment}" if node.users else value + comment)
                if dead := [operand.name for operand in node.all_input_nodes if last_user[operand] is node]:
                    lines.append(f"del {', '.join(dead)}")
        self._definitions.append(f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {x}\n" for x in lines))

    def _expression(self, module: fx.GraphModule, node: fx.Node) -> str:
        args, kwargs = list(node.args), dict(node.kwargs)
        if node.op in ("get_attr", "call_module"):
            callee = self._spell(operator.attrgetter(str(node.target))(module))
            if node.op == "get_attr":
                return callee
        elif node.op == "call_method":
            callee = f"({self._spell(args.pop(0))}).{node.target}"
        elif not isinstance(node.target, private.HigherOrderOperator):
            callee = self._spell(node.target)
        elif node.target.name() == "autograd_function_apply" and kwargs.keys() == _FUNCTION_KEYWORDS:
            callee, args, kwargs = self._autograd_function(module, node), args[2:], {}
        else:
            callee = self._spell(_higher_order.STAND_INS.get(node.target.name(), node.target))
            if node.target.name() == "tag_activation_checkpoint":
                kwargs |= _context_of(module, node)
        arguments = [*map(self._spell, args), *(f"{key}={self._spell(value)}" for key, value in kwargs.items())]
        if self._calls_from_user_lines and (place := user_line(node)):
            callee, arguments = self._constant(_caller_at(*place)), [callee, *arguments]
        return f"{callee}({', '.join(arguments)})"

    def _autograd_function(self, module: fx.GraphModule, node: Any) -> str:
        forward, backward = (self._expression(module, graph) for graph in node.args[:2])
        options = ", ".join(f"{key}={self._spell(value)}" for key, value in node.kwargs.items())
        name = f"Function{len(self._definitions)}"
        maker = self._spell(_higher_order.autograd_function)
        self._definitions.append(f"{name} = {maker}({forward}, compile_backward({backward}), {options})\n")
        return f"{name}.apply"

    def _spell(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if value is None or value is ... or type(value) in (bool, int, str):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if isinstance(value, slice):
            return f"slice({self._spell(value.start)}, {self._spell(value.stop)}, {self._spell(value.step)})"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self._spell, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._spell(key)}: {self._spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, fx.GraphModule):
            if id(value) not in self._names:
                self._define(value, self._names.setdefault(id(value), f"Subgraph{len(self._names)}"))
            return self._names[id(value)]
        if path := _import_path(value):
            self._modules.add(path[0])
            return path[1]
        return self._constant(value)

    def _constant(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"CONSTANT{len(self._names)}")
        self.constants[name] = value
        return name
