"""The base class of transforms."""

from typing import Any

__all__ = ["Transform"]


class Transform:
    """Changes a model, its weights or its traces. Override the hooks that you need."""

    changes_results = True
    """Whether its trace hooks make the program compute something else. If so, no call may fall back to eager."""

    _asks_for_cuda_graphs = False

    def transform_module(self, model: Any) -> None:
        """Change the `ThunderModule`, and with it the original. Called once, by `jit`."""

    def transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        """Turn one submodule's original weights, by their local names, into those that it has now."""
        return state_dict

    def reverse_transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        """The opposite of `transform_state_dict_for_submodule`."""
        return state_dict

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        """Change the computation before executors and autodiff see it, and return all three traces."""
        return prologue_trace, computation_trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: Any, **kwargs: Any) -> Any:
        """Change the forward or the backward trace as it is about to run."""
        return computation_trace

    def before_run(self, run: Any, inputs: list[Any]) -> None:
        """Called with real tensors whenever a forward or a backward trace is about to run."""

    def before_op(self, run: Any, op: Any, inputs: list[Any]) -> None:
        """Called before each kernel and each call of PyTorch in that trace."""

    def after_op(self, run: Any, op: Any, inputs: list[Any], outputs: list[Any]) -> None:
        """Called after each, for the last transform first."""

    def after_run(self, run: Any, outputs: list[Any]) -> None:
        """Called once the trace has run. The outputs of forward end with the values that are saved for backward."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
