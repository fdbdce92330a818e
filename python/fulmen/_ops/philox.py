"""What a generated kernel needs in order to draw the random numbers that PyTorch's dropout would."""

import functools
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private
from fulmen._pytorch.other_threads import is_only_thread

_LOW = 0xFFFFFFFF
_WORDS = 4
_BLOCK = 256
_PROBE_SEED = 0x1234_5678_9ABC_DEF0


def philox(seed: Any, counter: Tensor, stream: Tensor, word: Tensor) -> Tensor:
    """Philox4x32-10. Each 32-bit word is held in an int64."""
    key = [seed & _LOW, seed >> 32 & _LOW]
    x = [counter & _LOW, counter >> 32 & _LOW, stream & _LOW, stream >> 32 & _LOW]
    for _ in range(10):
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [(second >> 32 & _LOW) ^ x[1] ^ key[0], second & _LOW, (first >> 32 & _LOW) ^ x[3] ^ key[1], first & _LOW]
        key = [(key[0] + 0x9E3779B9) & _LOW, (key[1] + 0xBB67AE85) & _LOW]
    return torch.where(word < 2, torch.where(word == 0, x[0], x[1]), torch.where(word == 2, x[2], x[3]))


def reserve_philox(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The seed and the offset of the device's generator, which then moves on by `count`."""
    seed = offset = 0
    if count and (torch.cuda.is_current_stream_capturing() or not is_only_thread()):
        # A replay's state is known only on the device, and another thread could draw between a read and a write of it.
        # No other operator hands it out. This one draws a number for each pair of a query and a key.
        query, key = (
            torch.zeros(1, 1, rows, 8, dtype=torch.float32, device=device) for rows in (count // _WORDS, _WORDS)
        )
        state = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, key, None, False, 0.5)[2:]
        if state[0].is_cuda:
            return state
        seed, offset = map(int, state)
    elif count:
        generator = torch.cuda.default_generators[device.index]
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + count)
    as_tensor = functools.partial(torch.full, (), dtype=torch.int64, device=device)
    return as_tensor(seed - (seed >= 1 << 63) * (1 << 64)), as_tensor(offset)


def _sampled_mask(device: torch.device, dtype: torch.dtype, elements: int, places: Tensor) -> tuple[Tensor, int]:
    """Of a dropout by one half, with how far it moved the generator. This is the form of it that takes one."""
    generator = torch.Generator(device).manual_seed(_PROBE_SEED)
    mask = torch.ops.aten._fused_dropout(torch.empty(elements, dtype=dtype, device=device), 0.5, generator)[1]
    return mask.cpu()[places].bool(), generator.get_offset()


def drawing_order(device: torch.device, dtype: torch.dtype) -> tuple[int, int] | None:
    """The threads of PyTorch's kernel and the elements that each takes at a time, which depend on its version.

    None if no such order explains what it draws.
    """
    return None if torch.cuda.is_current_stream_capturing() else _probe_order(device, dtype)


@functools.cache
def _probe_order(device: torch.device, dtype: torch.dtype) -> tuple[int, int] | None:
    properties = torch.cuda.get_device_properties(device)
    threads = properties.multi_processor_count * (properties.max_threads_per_multi_processor // _BLOCK) * _BLOCK
    turns = 5
    elements = threads * _WORDS * turns
    with private.DisableTorchDispatch():
        places = torch.arange(0, elements, 9973, device="cpu")
        mask, offset = _sampled_mask(device, dtype, elements, places)
        for run in (_WORDS, 2 * _WORDS):
            counter = places // run // threads * (run // _WORDS) + places % run // _WORDS
            words = philox(_PROBE_SEED, counter, places // run % threads, places % _WORDS)
            if offset == turns * _WORDS and torch.equal(mask, words < 2**31):
                return threads, run
    return None
