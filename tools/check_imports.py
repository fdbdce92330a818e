"""Checks that the package's imports point down its layers and form no cycle. Deferred and type-only ones count too."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "fulmen"

# A module may import its own layer and those before it. It is in the layer that names the longest prefix of it.
LAYERS = {
    "basics": "_budget _errors _lazy _lookasides _python_version _registry devices dtypes",
    "PyTorch": "_pytorch _marks _precision.formats _precision.library _precision.minifloats",
    "autograd": "_autograd",
    "ops": "_ops",
    "capture": "_capture _bridge",
    "traces": "_trace clang core torch",
    "executors": "_executors executors.torch_compile extend",
    "compiled callables": "_func _function _generation _jit _module _wrapping",
    "features": """__main__ _compile _precision _pretrained _tools _whole_gradients core.module core.recipe
        core.transforms dev_utils distributed dynamo examine executors plugins precision recipes transforms""",
}
RANKS = {f"{PACKAGE}.{name}": rank for rank, names in enumerate(LAYERS.values()) for name in names.split()}


def rank_of(module: str) -> int | None:
    if module == PACKAGE:  # It gathers the public names.
        return len(LAYERS) - 1
    return next((RANKS[name] for name in reversed(prefixes(module)) if name in RANKS), None)


def prefixes(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def named_modules(node: ast.AST, modules: dict[str, Path]) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        members = (f"{node.module}.{alias.name}" for alias in node.names)
        return [member if member in modules else str(node.module) for member in members if member != f"{PACKAGE}._C"]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        return [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
    return []


def violations(root: Path) -> Iterator[str]:
    modules = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted((root / PACKAGE).rglob("*.py"))
    }
    graph: dict[str, set[str]] = {module: set() for module in modules}
    names = list(LAYERS)
    for module, path in modules.items():
        if (rank := rank_of(module)) is None:
            yield f"{path}: is in no layer of {Path(__file__).name}"
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            for imported in filter(modules.__contains__, named_modules(node, modules)):
                graph[module].add(imported)
                if (other := rank_of(imported) or 0) > rank:
                    yield f"{path}:{node.lineno}: imports {imported}: {names[rank]} must not depend on {names[other]}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other in turn: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    source = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1] / "python"
    sys.exit("\n".join(violations(source)) or None)
