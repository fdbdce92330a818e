"""Data, sharded, tensor and pipeline parallelism, on `torch.distributed`."""

from fulmen.distributed._api import (
    clip_grad_norm_,
    column_parallel,
    ddp,
    fsdp,
    full_state_dict,
    load_checkpoint,
    pipeline,
    pipeline_step,
    row_parallel,
    save_checkpoint,
    tensor_parallel,
)
from fulmen.distributed._data_parallel import skip_data_parallel_grad_sync
from fulmen.distributed._sharding import FSDPBucketingStrategy, FSDPType

__all__ = [
    "FSDPBucketingStrategy",
    "FSDPType",
    "clip_grad_norm_",
    "column_parallel",
    "ddp",
    "fsdp",
    "full_state_dict",
    "load_checkpoint",
    "pipeline",
    "pipeline_step",
    "row_parallel",
    "save_checkpoint",
    "skip_data_parallel_grad_sync",
    "tensor_parallel",
]
