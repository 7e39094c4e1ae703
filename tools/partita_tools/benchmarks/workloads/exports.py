"""Architectures outside the primary set, with random weights, from both of PyTorch's exporters.

They show whether the optimizations generalize beyond the primary workloads.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Architecture(NamedTuple):
    factory: Callable[[Any], Any]  # Takes the `transformers` package.
    shape: tuple[int, ...]  # The shape of the only input.
    takes_tokens: bool = False
    varies_in_length: bool = False

    def draw_input(self, rng: np.random.Generator) -> np.ndarray:
        shape = self.shape
        if self.varies_in_length:
            shape = shape[0], int(shape[1] * rng.uniform(0.6, 1.4))
        if self.takes_tokens:
            return rng.integers(5, 5000, shape)
        return rng.standard_normal(shape, np.float32)


def _create_tagger(_: Any) -> Any:
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.tags = nn.Embedding(5000, 128), nn.Linear(512, 17)
            self.context = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)

        def forward(self, ids: Any) -> Any:
            return (self.tags(self.context(self.words(ids))[0]),)

    return Tagger()


def _create_log_mel(_: Any) -> Any:
    import torch

    class LogMel(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.window, self.bands = torch.hann_window(400), torch.rand(80, 201)

        def forward(self, audio: Any) -> Any:
            # The TorchScript exporter has no complex tensors.
            is_complex = not torch.jit.is_tracing()
            bins = torch.stft(audio, 400, 160, window=self.window, return_complex=is_complex)
            power = (torch.view_as_real(bins) if is_complex else bins).pow(2).sum(-1)
            return ((self.bands @ power).clamp(min=1e-10).log10(),)

    return LogMel()


_IMAGE_SHAPE = 1, 3, 224, 224
_SMALL_VIT = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}

ARCHITECTURES = {
    "vit": Architecture(lambda t: t.ViTModel(t.ViTConfig(**_SMALL_VIT)), _IMAGE_SHAPE),
    "swin": Architecture(lambda t: t.SwinModel(t.SwinConfig()), _IMAGE_SHAPE),
    "convnext": Architecture(lambda t: t.ConvNextModel(t.ConvNextConfig()), _IMAGE_SHAPE),
    "mobilenet": Architecture(lambda t: t.MobileNetV2Model(t.MobileNetV2Config(initializer_range=0.1)), _IMAGE_SHAPE),
    "wav2vec2": Architecture(lambda t: t.Wav2Vec2Model(t.Wav2Vec2Config(num_hidden_layers=4)), (1, 32000), False, True),
    "t5": Architecture(lambda t: t.T5EncoderModel(t.T5Config()), (2, 64), True, True),
    "tagger": Architecture(_create_tagger, (4, 40), True),
    "log-mel": Architecture(_create_log_mel, (2, 80000)),
}


def export_first_output(
    module: Any, example: np.ndarray, target: Path, dynamic_axes: tuple[int, ...], dynamo: bool = False
) -> None:
    """Export a module with one input, which is named x."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, x: Any) -> Any:
            return self.inner(x)[0]

    sizes: dict[str, Any] = {"dynamic_axes": {"x": {axis: f"d{axis}" for axis in dynamic_axes}}}
    if dynamo:
        sizes = {"dynamic_shapes": (dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO),)}
    torch.onnx.export(
        FirstOutput().eval(),
        (torch.from_numpy(example),),
        target,
        input_names=["x"],
        opset_version=18 if dynamo else 17,
        dynamo=dynamo,
        verbose=False,
        **sizes,
    )


def export_architecture(name: str, dynamo: bool, target: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    example = architecture.draw_input(np.random.default_rng(0))
    dynamic_axes = (0, 1) if architecture.varies_in_length else (0,)
    export_first_output(architecture.factory(transformers), example, target, dynamic_axes, dynamo)
