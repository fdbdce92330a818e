"""New processes for tests, forked from a server that has done the slow imports."""

import multiprocessing

PATIENCE = 240  # Seconds, after which one is taken to hang.

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "pytest",
        "fulmen.distributed",
        "fulmen.examine",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "transformers.generation.utils",
    ]
)
