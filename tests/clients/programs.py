"""Five programs that do not import Partita: `programs.py CLIENT DIRECTORY RESULT_FILE REPEATS`.

Each function is named after its client. It sets the client up, and returns a job that returns results by name.
"""

import pickle
import statistics
import sys
import time
import wave
from pathlib import Path

import numpy as np

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "A partita is a suite of pieces for one instrument.",
    "Invoice 2048 is due on the first of March.",
    "Please water the plants while we are away.",
]


def magika(directory):
    from magika import Magika

    detector = Magika()
    sources = [Path(module.__file__) for module in (pickle, statistics, wave)]
    files = [*sources, *(directory / name for name in ("page.png", "speech.wav", "voice.onnx.json"))]

    def run_job():
        results = detector.identify_paths(files * 4)
        return {
            "labels": [str(r.output.label) for r in results],
            "scores": [r.score for r in results],
        }

    return run_job


def rapidocr(directory):
    import rapidocr

    # Explicit paths to the models in the wheel prevent downloads.
    models = Path(rapidocr.__file__).parent / "models"
    paths = {
        f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*.onnx"))) for stage in ("Det", "Cls", "Rec")
    }
    engine = rapidocr.RapidOCR(params={**paths, "Global.log_level": "error"})

    def run_job():
        result = engine(directory / "page.png")
        return {"text": result.txts, "boxes": result.boxes, "scores": result.scores}

    return run_job


def faster_whisper(directory):
    from faster_whisper import decode_audio, vad

    speech = decode_audio(str(directory / "speech.wav"))
    audio = np.tile(np.concatenate([speech, np.zeros(48_000, np.float32)]), 6)[: 512 * 1875]

    def run_job():
        spans = vad.get_speech_timestamps(audio)
        start = vad.get_vad_model()(audio[: 512 * 64])
        return {"spans": [(span["start"], span["end"]) for span in spans], "speech": start}

    return run_job


def fastembed(directory):
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        cache_dir=str(directory / "fastembed"),
        specific_model_path=str(directory / "minilm"),
        local_files_only=True,
    )
    texts = [" ".join(SENTENCES[: 1 + number % 4]) for number in range(32)]
    return lambda: {"vectors": list(model.embed(texts))}


def piper(directory):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(directory / "voice.onnx")
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # Runtimes draw different noise.

    def run_job():
        chunks = voice.synthesize(" ".join(SENTENCES), config)
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return run_job


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main(client, directory, result_file, repeats):
    run_job, setup = time_call(globals()[client], Path(directory))
    results, first = time_call(run_job)
    times = [time_call(run_job)[1] for _ in range(int(repeats))]
    record = {
        "runtime": sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0],
        "results": {name: np.asarray(value) for name, value in results.items()},
        "start": setup + first,
        "warm": statistics.median(times) if times else None,
    }
    Path(result_file).write_bytes(pickle.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
