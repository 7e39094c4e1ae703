"""One workload on one runtime. Every timed call starts from host arrays and ends with one."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import partita
from partita_tools.benchmarks.cuda.models import ARCHITECTURES, export_if_missing
from partita_tools.benchmarks.decoder import create_feeds as decoder_feeds

CUDA = "CUDAExecutionProvider"
_DECODED_TOKEN_COUNT = 32  # Decoded after each prompt.
_CALLS_PER_ROUND = 10

Round = Callable[[], list[float]]  # Returns the duration of each of several calls, in seconds.


class Workload(NamedTuple):
    model: str
    batch: int
    length: int

    def draw_feeds(self) -> dict[str, np.ndarray]:
        return ARCHITECTURES[self.model].draw_feeds(np.random.default_rng(), self.batch, self.length)


def _time_call(call: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def _create_round(workload: Workload, start: Callable[[Any], Any]) -> Round:
    """Create a round that times `start`. For the decoder, `start` prefills and returns the function to time."""

    def time_calls() -> list[float]:
        feeds = workload.draw_feeds()
        return [_time_call(start, feeds) for _ in range(_CALLS_PER_ROUND)]

    def time_tokens() -> list[float]:
        decode_token = start(workload.draw_feeds())
        ids = np.random.default_rng().integers(100, 40000, (_DECODED_TOKEN_COUNT, workload.batch, 1))
        return [_time_call(decode_token, token, workload.length + n) for n, token in enumerate(ids)]

    return time_tokens if workload.model == "llm" else time_calls


def open_session(path: Path, precision: str) -> partita.InferenceSession:
    options = partita.SessionOptions(allow_fallback=False)
    options.providers = [(CUDA, {"use_tf32": precision == "tf32"})]
    options.precision = "float32" if precision == "tf32" else precision
    return partita.InferenceSession(path, options)


def create_partita_round(workload: Workload, session: partita.InferenceSession) -> Round:
    def run_prefill(prompt: dict[str, np.ndarray]) -> Any:
        past = session.run_with_ort_values(None, prompt)[1:]

        def decode_token(ids: np.ndarray, past_length: int) -> np.ndarray:
            logits, *past[:] = session.run_with_ort_values(None, decoder_feeds(ids, past, past_length))
            return logits.numpy()

        return decode_token

    return _create_round(workload, run_prefill if workload.model == "llm" else lambda feeds: session.run(None, feeds))


def compute_error_against_numpy(workload: Workload, session: partita.InferenceSession, path: Path) -> float:
    """Return the largest relative error of any output. The decoder is checked on a prefill and a decode step."""
    reference = partita.InferenceSession(path, providers=[("CPUExecutionProvider", {"compile": False})])
    feeds, errors = workload.draw_feeds(), []
    for _ in range(2 if workload.model == "llm" else 1):
        expected_outputs = reference.run(None, feeds)
        for _ in range(3):  # Launched directly, then captured, then replayed.
            for actual, expected in zip(session.run(None, feeds), expected_outputs, strict=True):
                errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        if workload.model == "llm":
            feeds = decoder_feeds(feeds["input_ids"][:, :1], expected_outputs[1:], workload.length)
    return float(np.max(errors))


def create_torch_round(workload: Workload, precision: str, compiles: bool) -> Round:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    module = ARCHITECTURES[workload.model].create_module().to("cuda", dtype)
    timed_module = torch.compile(module, mode="reduce-overhead") if compiles else module

    def upload_array(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).cuda()
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def run_encoder(feeds: dict[str, np.ndarray]) -> Any:
        return timed_module(**{name: upload_array(array) for name, array in feeds.items()})[0].float().cpu()

    if workload.model != "llm":
        return _create_round(workload, run_encoder)
    # A graph can be replayed only over a cache of fixed size.
    static_cache = transformers.StaticCache(module.config, max_cache_len=workload.length + _DECODED_TOKEN_COUNT)

    def run_prefill(prompt: dict[str, np.ndarray]) -> Any:
        static_cache.reset()
        cache = static_cache if compiles else transformers.DynamicCache()
        module(upload_array(prompt["input_ids"]), past_key_values=cache, use_cache=True)

        def decode_token(ids: np.ndarray, past_length: int) -> Any:
            positions = upload_array(np.full_like(ids, past_length))
            result = timed_module(upload_array(ids), position_ids=positions, past_key_values=cache, use_cache=True)
            return result.logits.float().cpu()

        return decode_token

    return _create_round(workload, run_prefill)


def serve_requests(pipe: Any, runtime: str, workload: Workload, args: argparse.Namespace, lock: Any) -> None:
    try:
        error = math.nan
        if runtime == "partita":
            with lock:
                path = export_if_missing(workload.model, args.models)
            session = open_session(path, args.precision)
            checked = workload._replace(batch=min(workload.batch, args.check_batch))
            error = compute_error_against_numpy(checked, session, path)
            run_round = create_partita_round(workload, session)
        else:
            run_round = create_torch_round(workload, args.precision, compiles=runtime == "compile")
        run_round()
        pipe.send(error)
        while pipe.recv():
            run_round()  # Warm up: the GPU has been idle, and other processes have used its caches.
            pipe.send(run_round())
    except Exception as failure:
        pipe.send(RuntimeError(f"{runtime}: {type(failure).__name__}: {failure}"[:1500]))
