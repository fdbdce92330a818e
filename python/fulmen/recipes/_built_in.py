"""The "default" and "hf-transformers" recipes."""

from typing import Any

from fulmen import _executors
from fulmen._generation import is_from_transformers
from fulmen.core.recipe import Recipe

_OUR_FUSERS = ("cuda_fusion", "cpu_fusion")
_FUSERS: dict[str | None, list[str]] = {"nvfuser": [*_OUR_FUSERS], "torch.compile": ["torchcompile"], None: []}


class BaseRecipe(Recipe):
    """The default executors, in the editable list `executor_names`. The fuser "nvfuser" stands for Fulmen's own."""

    def __init__(
        self,
        show_progress: bool = False,  # Progress is always shown on a terminal.
        fuser: str | None = "nvfuser",
        interpreter: str = "thunder.jit",
        plugins: Any = None,
    ) -> None:
        super().__init__(plugins, interpreter)
        if not isinstance(fuser, str | None) or fuser not in _FUSERS:
            raise ValueError(f"fuser must be 'nvfuser', 'torch.compile' or None, not {fuser!r}")
        self.show_progress, self.fuser = show_progress, fuser
        self.executor_names: list[Any] = _executors.names_of(_executors.defaults)
        if fuser != "nvfuser":
            self.executor_names = [name for name in self.executor_names if name not in _OUR_FUSERS] + _FUSERS[fuser]

    def setup_executors(self) -> list[Any]:
        return list(self.executor_names)


@Recipe.register("peft")
@Recipe.register("transformers")
class HFTransformers(BaseRecipe):
    """For the models of transformers and peft."""

    _takes = staticmethod(is_from_transformers)

    def __init__(self, show_progress: bool = False, interpreter: str = "thunder.jit", plugins: Any = None) -> None:
        super().__init__(show_progress, interpreter=interpreter, plugins=plugins)

    @classmethod
    def validate(cls, model: Any) -> bool:
        if not cls._takes(model):
            kind = type(model).__name__
            raise TypeError(f'the recipe "hf-transformers" takes a model of transformers or peft, not {kind}')
        return True
