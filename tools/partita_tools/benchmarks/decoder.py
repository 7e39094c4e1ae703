"""The export and the feeds of one SmolLM2-135M step with explicit key/value caches."""

from pathlib import Path
from typing import Any

import numpy as np

LAYER_COUNT, KV_HEAD_COUNT, HEAD_SIZE = 30, 3, 64
CACHE_NAMES = [f"{layer}.{kind}" for layer in range(LAYER_COUNT) for kind in ("key", "value")]


def create_feeds(ids: np.ndarray, past: list[Any], past_length: int) -> dict[str, Any]:
    batch, length = ids.shape
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past_length + length), np.int64),
        "position_ids": np.arange(past_length, past_length + length)[None].repeat(batch, 0),
        **{f"past_key_values.{name}": cache for name, cache in zip(CACHE_NAMES, past, strict=True)},
    }


def draw_prompt(rng: np.random.Generator, batch: int, length: int) -> dict[str, Any]:
    empty = np.zeros((batch, KV_HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    return create_feeds(rng.integers(100, 40000, (batch, length)), [empty] * len(CACHE_NAMES), 0)


def export_decoder(module: Any, path: Path) -> None:
    import torch
    from transformers import DynamicCache

    class WithCaches(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> Any:
            cache: Any = DynamicCache()
            for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(*pair, layer)
            logits = self.inner(ids, mask, positions, cache, use_cache=True).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    past = [np.ones((2, KV_HEAD_COUNT, 7, HEAD_SIZE), np.float32) for _ in CACHE_NAMES]
    example = create_feeds(np.ones((2, 4), np.int64), past, 7)
    ids, mask, positions, *caches = map(torch.from_numpy, example.values())
    dynamic = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        WithCaches().eval(),
        (ids, mask, positions, caches),
        path,
        input_names=list(example),
        output_names=["logits", *(f"present.{name}" for name in CACHE_NAMES)],
        dynamic_shapes=(*[{0: dynamic, 1: dynamic}] * 3, [{0: dynamic, 2: dynamic}] * len(CACHE_NAMES)),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
