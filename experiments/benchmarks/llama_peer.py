"""The peer of the `batching` benchmark: llama.cpp, through llama-cpp-python, which compiles it for this CPU.

It reads a GGUF file's path and token ids as JSON from each line of stdin, and prints what it measured.
"""

import json
import os
import sys
import time
from typing import Any

import llama_cpp as lib
import numpy as np

THREADS = len(os.sched_getaffinity(0))


def decode(context: Any, rows: list[tuple[int, int, int, bool]]) -> None:
    """Each row is a sequence, a position, a token, and whether its logits are wanted."""
    batch = lib.llama_batch_init(len(rows), 0, 1)
    batch.n_tokens = len(rows)
    for n, (sequence, position, token, is_wanted) in enumerate(rows):
        batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.logits[n] = token, position, 1, is_wanted
        batch.seq_id[n][0] = sequence
    assert lib.llama_decode(context, batch) == 0
    lib.llama_batch_free(batch)


def measure(path: str, prompts: list[list[int]], tokens: int) -> list[float]:
    """The seconds for the prompts, and for the rest of their greedy replies. With no `tokens`, their perplexity."""
    model, settings = (
        lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params()),
        lib.llama_context_default_params(),
    )
    settings.n_ctx, settings.n_seq_max, settings.n_batch = (
        max(512, 256 + len(prompts[0])) * len(prompts),
        len(prompts),
        4096,
    )
    settings.n_threads = settings.n_threads_batch = THREADS
    context, size = (
        lib.llama_init_from_model(model, settings),
        lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model)),
    )

    def logits(row: int) -> Any:
        return np.ctypeslib.as_array(lib.llama_get_logits_ith(context, row), (size,))

    decode(context, [(0, 0, 0, True)])  # so that the weights are in memory
    lib.llama_memory_clear(lib.llama_get_memory(context), True)
    rows = [
        (n, at, token, not tokens or at == len(ids) - 1)
        for n, ids in enumerate(prompts)
        for at, token in enumerate(ids)
    ]
    start = time.perf_counter()
    decode(context, rows)
    prompted = time.perf_counter()
    if tokens:
        for _ in range(tokens - 1):
            rows = [
                (n, at + 1, int(logits(row).argmax()), True) for row, (n, at, _, is_last) in enumerate(rows) if is_last
            ]
            decode(context, rows)
        result = [prompted - start, time.perf_counter() - prompted]
    else:
        scored = [(logits(row - 1).astype(float), token) for row, (_, at, token, _) in enumerate(rows) if at]
        losses = [np.log(np.exp(row - row.max()).sum()) + row.max() - row[token] for row, token in scored]
        result = [float(np.exp(np.mean(losses)))]
    lib.llama_free(context)
    lib.llama_model_free(model)
    return result


for line in sys.stdin:
    print(json.dumps(measure(*json.loads(line))), flush=True)
