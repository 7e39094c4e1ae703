"""Four real architectures with seeded random weights, as PyTorch modules and as ONNX files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from partita_tools.benchmarks import decoder
from partita_tools.benchmarks.worker import Feeds


@dataclass(frozen=True)
class Architecture:
    factory: Callable[[Any], Any]  # Takes the `transformers` package.
    draw_feeds: Callable[[np.random.Generator, int, int], Feeds]  # Takes a batch size and a length.

    def create_module(self) -> Any:
        import torch
        import transformers

        torch.manual_seed(0)
        return self.factory(transformers).eval()


def _draw_tokens(rng: np.random.Generator, batch: int, length: int) -> Feeds:
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


ARCHITECTURES = {
    "minilm": Architecture(
        lambda t: t.BertModel(
            t.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536),
            add_pooling_layer=False,
        ),
        _draw_tokens,
    ),
    "resnet50": Architecture(
        lambda t: t.ResNetForImageClassification(t.ResNetConfig(num_labels=1000)),
        lambda rng, batch, side: {"pixel_values": rng.random((batch, 3, side, side), np.float32)},
    ),
    "whisper": Architecture(
        lambda t: t.WhisperModel(t.WhisperConfig()).encoder,
        lambda rng, batch, frames: {"input_features": rng.random((batch, 80, frames), np.float32)},
    ),
    "llm": Architecture(
        lambda t: t.LlamaForCausalLM(
            t.LlamaConfig(
                vocab_size=49152,
                hidden_size=576,
                intermediate_size=1536,
                num_hidden_layers=decoder.LAYER_COUNT,
                num_attention_heads=9,
                num_key_value_heads=decoder.KV_HEAD_COUNT,
                tie_word_embeddings=True,
            )
        ),
        decoder.draw_prompt,
    ),
}
TYPICAL_LENGTH = {"minilm": 128, "resnet50": 224, "whisper": 3000, "llm": 128}


def export_if_missing(name: str, directory: Path) -> Path:
    """Return the path of the architecture's ONNX file in `directory`, and export it if it does not exist."""
    path = directory / f"{name}.onnx"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        if name == "llm":
            decoder.export_decoder(ARCHITECTURES[name].create_module(), path)
        else:
            _export_encoder(name, path)
    return path


def _export_encoder(name: str, path: Path) -> None:
    import torch

    architecture = ARCHITECTURES[name]
    feeds = architecture.draw_feeds(np.random.default_rng(0), 2, TYPICAL_LENGTH[name])
    if "attention_mask" in feeds:
        feeds["attention_mask"][1, 5:] = 0  # The tracer would omit an all-ones mask.

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = architecture.create_module()

        def forward(self, *inputs: Any) -> Any:
            return self.inner(**dict(zip(feeds, inputs, strict=True)))[0]

    dynamic_axes = {0: "batch", 1: "length"} if name == "minilm" else {0: "batch"}
    torch.onnx.export(
        Positional().eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        dynamic_axes=dict.fromkeys(feeds, dynamic_axes),
        opset_version=17,
        dynamo=False,
    )
