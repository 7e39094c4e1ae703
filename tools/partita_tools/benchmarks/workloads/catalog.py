"""The timed workloads: a model, one pass of calls on it, and the target speed-up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from partita_tools.benchmarks import decoder
from partita_tools.benchmarks.worker import Feeds, RunFunction
from partita_tools.benchmarks.workloads import exports, models

Pass = Callable[[RunFunction], list[np.ndarray]]


@dataclass(frozen=True)
class Workload:
    get_model_path: models.ModelSource
    prepare_pass: Callable[[Generator], Pass]  # Draws fresh inputs; only the returned pass is timed.
    target_speedup: float  # onnxruntime's time divided by Partita's.
    tolerance: float = 1e-4  # On |partita - onnxruntime| / |onnxruntime|, per output.


def repeat_calls(draw: Callable[[Generator], Feeds], count: int = 1) -> Callable[[Generator], Pass]:
    """Return a function that prepares a pass of `count` independent calls, whose result is that of the last."""

    def prepare_pass(rng: Generator) -> Pass:
        batch = [draw(rng) for _ in range(count)]

        def run_pass(run: RunFunction) -> list[np.ndarray]:
            for feeds in batch:
                outputs = run(feeds)
            return outputs

        return run_pass

    return prepare_pass


def create_normal_sampler(**shapes: tuple[int, ...]) -> Callable[[Generator], Feeds]:
    return lambda rng: {k: rng.standard_normal(shape, np.float32) for k, shape in shapes.items()}


def draw_sentences(rng: Generator, lengths: Any) -> Feeds:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = rng.integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def draw_query(rng: Generator) -> Feeds:
    return draw_sentences(rng, [rng.integers(6, 25)])


def draw_passages(rng: Generator) -> Feeds:
    return draw_sentences(rng, rng.integers(40, 200, rng.integers(2, 9)))


def draw_phonemes(rng: Generator) -> Feeds:
    length = rng.integers(60, 140)
    return {
        "input": rng.integers(3, 100, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),  # No noise, so that runtimes can be compared.
    }


def draw_table_rows(rng: Generator) -> Feeds:
    rows = rng.choice(models.load_digits_dataset()[0], 10_000)
    return {"X": rows + rng.normal(0, 2, rows.shape).astype(np.float32)}


def prepare_classifier_pass(rng: Generator) -> Pass:
    """Prepare a pass that omits the labels from the comparison: rounding decides them where votes tie."""
    feeds = draw_table_rows(rng)
    return lambda run: run(feeds)[1:]


def draw_prompt(rng: Generator) -> Feeds:
    return decoder.draw_prompt(rng, 1, int(rng.integers(100, 160)))


def prepare_decode_pass(rng: Generator) -> Pass:
    """Prepare 16 decode steps, each fed the caches that the previous step returned."""
    shape = 1, decoder.KV_HEAD_COUNT, rng.integers(64, 192), decoder.HEAD_SIZE
    start = [rng.standard_normal(shape, np.float32) / 4 for _ in decoder.CACHE_NAMES]
    tokens = rng.integers(100, 40000, (16, 1, 1))

    def run_pass(run: RunFunction) -> list[np.ndarray]:
        past = start
        for token in tokens:
            logits, *past = run(decoder.create_feeds(token, past, past[0].shape[2]))
        return [logits, past[-1]]

    return run_pass


def prepare_audio_pass(rng: Generator) -> Pass:
    """Prepare 100 calls on 32 ms chunks, which carry the recurrent state."""
    chunks = rng.standard_normal((100, 1, 576), np.float32) / 10
    rate = np.array(16000)

    def run_pass(run: RunFunction) -> list[np.ndarray]:
        state = np.zeros((2, 1, 128), np.float32)
        for chunk in chunks:
            speech, state = run({"input": chunk, "state": state, "sr": rate})
        return [speech, state]

    return run_pass


def draw_file_bytes(rng: Generator) -> Feeds:
    return {"bytes": rng.integers(0, 256, (1, 2048), np.int32)}


def draw_page_image(rng: Generator) -> Feeds:
    return create_normal_sampler(x=(1, 3, *(32 * rng.integers(14, 24, 2))))(rng)


EINSUM_SAMPLER = create_normal_sampler(a=(8, 256, 256), b=(8, 256, 256), c=(8, 256))

PRIMARY_WORKLOADS = {
    "minilm-query": Workload(models.MINILM, repeat_calls(draw_query, 20), 1.8),
    "minilm-passages": Workload(models.MINILM, repeat_calls(draw_passages, 2), 1.3),
    # This model amplifies rounding: onnxruntime differs from itself by up to 0.2 with its
    # optimizer off. The tolerance catches only gross errors; test int8 kernels bit for bit.
    "minilm-int8": Workload(models.MINILM_INT8, repeat_calls(draw_passages, 2), 1.8, tolerance=0.3),
    "whisper-encoder": Workload(models.WHISPER_ENCODER, repeat_calls(create_normal_sampler(x=(1, 80, 3000))), 1.3),
    "llm-prefill": Workload(models.SMOLLM2, repeat_calls(draw_prompt), 1.3),
    "llm-decode": Workload(models.SMOLLM2, prepare_decode_pass, 2.3, tolerance=1e-3),
    "resnet50": Workload(models.RESNET50, repeat_calls(create_normal_sampler(x=(1, 3, 224, 224)), 4), 1.3),
    "ocr-detector": Workload(models.OCR_DETECTOR, repeat_calls(draw_page_image, 2), 1.7, tolerance=1e-3),
    "magika": Workload(models.MAGIKA, repeat_calls(draw_file_bytes, 20), 1.4),
    "piper-tts": Workload(models.PIPER, repeat_calls(draw_phonemes), 1.8, tolerance=1e-3),
    "vad-stream": Workload(models.SILERO_VAD, prepare_audio_pass, 3.0),
    "random-forest": Workload(models.RANDOM_FOREST, prepare_classifier_pass, 3.0),
    "boosted-trees": Workload(models.BOOSTED_TREES, repeat_calls(draw_table_rows), 6.0),
    "tiny-mlp": Workload(models.TINY_MLP, repeat_calls(create_normal_sampler(x=(1, 32)), 2000), 2.0),
    "einsum-chain": Workload(models.EINSUM_CHAIN, repeat_calls(EINSUM_SAMPLER, 4), 5.0),
}
NOT_TRAINED_NETWORKS = {"random-forest", "boosted-trees", "tiny-mlp", "einsum-chain"}


def _create_exported_workload(name: str, exporter: str) -> Workload:
    source = models.cache_model(f"{name}-{exporter}", partial(exports.export_architecture, name, exporter == "dynamo"))
    draw = exports.ARCHITECTURES[name].draw_input
    return Workload(source, repeat_calls(lambda rng: {"x": draw(rng)}, 2), 1.15, 1e-3)


OTHER_WORKLOADS = {
    f"{name}-{exporter}": _create_exported_workload(name, exporter)
    for name in exports.ARCHITECTURES
    for exporter in ("script", "dynamo")
    if (name, exporter) not in {("swin", "dynamo"), ("t5", "dynamo")}  # PyTorch fails on these.
}
OTHER_WORKLOADS["calibrated-svm"] = Workload(models.CALIBRATED_SVM, prepare_classifier_pass, 1.15)
# At level 4 activations are rounded to int8, and these models amplify differences in that rounding.
OTHER_WORKLOADS |= {
    f"{name}-4bit-level{level}": replace(
        PRIMARY_WORKLOADS[name],
        get_model_path=models.quantize_to_4_bits(PRIMARY_WORKLOADS[name].get_model_path, name.partition("-")[0], level),
        target_speedup=1.15,
        tolerance=tolerance,
    )
    for name in ("minilm-query", "minilm-passages", "llm-prefill")
    for level, tolerance in ((0, 1e-4), (4, 0.1))
}
OTHER_WORKLOADS["llm-decode-4bit-level0"] = replace(
    PRIMARY_WORKLOADS["llm-decode"],
    get_model_path=OTHER_WORKLOADS["llm-prefill-4bit-level0"].get_model_path,
    target_speedup=1.15,
)
NOT_TRAINED_NETWORKS |= {"calibrated-svm", "log-mel-script", "log-mel-dynamo"}
