"""Checksums of a checkpoint's files. Each rank reads a share of them."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

_BYTES_AT_ONCE = 1 << 24


def _checksum(path: Path) -> int | OSError:
    total = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BYTES_AT_ONCE):
                total = zlib.crc32(block, total)
    except OSError as error:
        return error  # For all ranks to raise.
    return total


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _of_all_ranks(folder: Path, names: Iterable[str]) -> dict[str, int]:
    shares: list[Any] = [{name: _checksum(folder / name) for name in names}] * _place()[1]
    if dist.is_initialized():
        dist.all_gather_object(shares, shares[0])
    found = dict(sorted(item for share in shares for item in share.items()))
    for value in found.values():
        if isinstance(value, OSError):
            raise RuntimeError(f"the checkpoint in {folder} could not be used: {value}")
    return found


def of_written_files(folder: Path) -> dict[str, int]:
    """Each rank reads its own, since a network file system may not show the others' yet."""
    rank, _ = _place()
    own = [path.name for path in folder.glob(f"__{rank}_*.distcp")]
    return _of_all_ranks(folder, [*own, ".metadata"] if rank == 0 else own)


def verify(folder: Path, checksums: Mapping[str, int]) -> None:
    """Raises on every rank if any file is damaged."""
    rank, count = _place()
    for name, checksum in _of_all_ranks(folder, sorted(checksums)[rank::count]).items():
        if checksum != checksums[name]:
            raise RuntimeError(f"the checkpoint in {folder} could not be used: {name} is damaged, by its checksum")
