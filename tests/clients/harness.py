"""Run clients under either runtime. `python -m tests.clients.harness [CLIENT...]` times them."""

import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from tests.clients import programs

CLIENTS = ["magika", "rapidocr", "faster_whisper", "fastembed", "piper"]
LAUNCHERS = {
    "onnxruntime": [sys.executable],
    "partita": [Path(sysconfig.get_path("scripts"), "partita"), "exec"],
}

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_DOWNLOADS = {
    "voice.onnx": ("rhasspy/piper-voices", _VOICE),
    "voice.onnx.json": ("rhasspy/piper-voices", f"{_VOICE}.json"),
    "minilm/model.onnx": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    **{f"minilm/{name}": ("Xenova/all-MiniLM-L6-v2", name) for name in _TOKENIZER},
}


def prepare_directory(directory):
    """Populate `directory` with the models, an image of text and a recording of that text."""
    (directory / "minilm").mkdir()
    for name, source in _DOWNLOADS.items():
        (directory / name).symlink_to(hf_hub_download(*source))
    page = Image.new("RGB", (992, 736), "white")
    for line, sentence in enumerate(programs.SENTENCES * 2):
        position = 40, 40 + 80 * line
        ImageDraw.Draw(page).text(position, sentence, "black", ImageFont.load_default(36))
    page.save(directory / "page.png")
    with wave.open(str(directory / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 22_050, 0, "NONE", ""))
        audio = run_client("piper", "onnxruntime", directory)["results"]["audio"]
        file.writeframes((32_767 * audio).astype("<i2").tobytes())


def run_client(client, runtime, directory, repeats=0):
    file = directory / "record.pickle"
    command = [*LAUNCHERS[runtime], programs.__file__, client, directory, file, str(repeats)]
    subprocess.run(command, check=True, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"})
    record = pickle.loads(file.read_bytes())
    assert record["runtime"] == runtime
    return record


def main(clients):
    with tempfile.TemporaryDirectory() as name:
        prepare_directory(directory := Path(name))
        for client in clients:
            run_client(client, "partita", directory)  # Fills the cache of compiled code.
            for runtime in LAUNCHERS:
                record = run_client(client, runtime, directory, repeats=7)
                start, warm = record["start"], 1000 * record["warm"]
                print(
                    f"{client:15}{runtime:12} start {start:5.2f} s   warm {warm:7.1f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or CLIENTS)
