"""How the ranks of a group learn that they are about to do the same thing, before a mismatch could hang them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fulmen.distributed._backends import backends_of, twin_of

_LONGEST_TEXT = 2048


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def _encoded(text: str) -> torch.Tensor:
    padded = bytearray(text.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT))
    return torch.frombuffer(padded, dtype=torch.uint8)


class Agreement:
    """Uses a Gloo group of its own, so it waits neither for the GPU nor behind a large collective."""

    def __init__(self, group: Any) -> None:
        self._ranks = dist.get_process_group_ranks(group)
        self._side: Any = None
        if group.size() > 1 and "fake" not in backends_of(group).values():
            self._side = twin_of(group, dist.ProcessGroupGloo)

    def greatest(self, numbers: Sequence[int]) -> list[int]:
        """Of each number, over the ranks."""
        if self._side is None:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._side.allreduce([tensor], dist.ReduceOp.MAX).wait()
        return tensor.tolist()

    def are_unanimous(self, texts: Sequence[str]) -> list[bool]:
        bounds = self.greatest([bound for digest in map(_digest, texts) for bound in (digest, -digest)])
        return [highest == -lowest for highest, lowest in zip(bounds[::2], bounds[1::2], strict=True)]

    def is_unanimous(self, text: str) -> bool:
        return self.are_unanimous([text])[0]

    def require(self, text: str, subject: str) -> None:
        """Raises on every rank unless all give the same text."""
        if self.is_unanimous(text):
            return
        mine = _encoded(text)
        texts = [torch.empty_like(mine) for _ in self._ranks]
        self._side.allgather([texts], [mine]).wait()
        first_to_say: dict[str, int] = {}
        for rank, each in zip(self._ranks, texts, strict=True):
            first_to_say.setdefault(bytes(each.tolist()).decode(errors="replace").rstrip(), rank)
        lines = [f"\n  rank {rank}: {each}" for each, rank in first_to_say.items()]
        raise RuntimeError(f"the ranks differ in {subject}:{''.join(lines[:4])}")

    def announce(self, text: str, peer: int) -> Any:
        """Starts telling one rank what it is about to be sent."""
        return self._side.send([torch.tensor([_digest(text)], device="cpu")], peer, 0)

    def expect(self, text: str, peer: int) -> None:
        announced = torch.empty(1, dtype=torch.int64, device="cpu")
        self._side.recv([announced], peer, 0).wait()
        if announced.item() != _digest(text):
            raise RuntimeError(
                f"rank {self._ranks[peer]} sent something other than {text}; all stages need the same inputs and mode"
            )


def fingerprint(texts: list[str]) -> str:
    return f"{_digest(repr(texts)):x}"
