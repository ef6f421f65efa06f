"""Libraries that run on ONNX Runtime, used as their own documents say. None of this knows about einfuse.

Each use takes a folder for the files that it exports, and gives its results.
"""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Use = Callable[[Path], dict[str, Any]]
USES: dict[str, Use] = {}
SENTENCE = "The quick brown fox jumps over the lazy dog."
TEXTS = [SENTENCE, "Hello.", "A compiler sees the whole model at once, so it can fuse what a library must call apart."]


def use(function: Use) -> Use:
    USES[function.__name__] = function
    return function


def _download(repository: str, name: str) -> str:
    return str(importlib.import_module("huggingface_hub").hf_hub_download(repository, name))


def _exported(folder: Path, export: Callable[[], Any]) -> str:
    if not folder.exists():
        export().save_pretrained(str(folder))
    return str(folder)


def _spoken(text: str) -> Any:
    library, name = importlib.import_module("piper"), "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = library.PiperVoice.load(*(_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    chunks = voice.synthesize(text, library.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def speech(folder: Path) -> Any:
    """The sentence at 16 kHz, between two half seconds of silence."""
    if not (path := folder / "speech.npy").exists():
        audio = _spoken(SENTENCE)
        resampled = np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio)
        np.save(path, np.pad(resampled, 8000).astype(np.float32))
    return np.load(path)


@use
def piper(folder: Path) -> dict[str, Any]:
    return {"audio": _spoken(SENTENCE)}


@use
def embedding(folder: Path) -> dict[str, Any]:
    kind = importlib.import_module("sentence_transformers").SentenceTransformer
    path = _exported(folder / "embedding", lambda: kind("sentence-transformers/all-MiniLM-L6-v2", backend="onnx"))
    model = kind(path, backend="onnx")
    return {"one": model.encode(SENTENCE), "many": model.encode(TEXTS * 10)}


@use
def reranking(folder: Path) -> dict[str, Any]:
    kind = importlib.import_module("sentence_transformers").CrossEncoder
    path = _exported(folder / "reranking", lambda: kind("cross-encoder/ms-marco-MiniLM-L6-v2", backend="onnx"))
    model, pairs = kind(path, backend="onnx"), [("What does the fox do?", text) for text in TEXTS * 10]
    return {"one": model.predict(pairs[:1]), "many": model.predict(pairs)}


@use
def whisper(folder: Path) -> dict[str, Any]:
    name, export = "openai/whisper-tiny", importlib.import_module("optimum.exporters.onnx").main_export
    if not (path := folder / "whisper").exists():
        export(name, path, task="automatic-speech-recognition-with-past", do_validation=False)
    processor = importlib.import_module("transformers").AutoProcessor.from_pretrained(name)
    model = importlib.import_module("optimum.onnxruntime").ORTModelForSpeechSeq2Seq.from_pretrained(path)
    features, results = processor(speech(folder), sampling_rate=16000, return_tensors="pt").input_features, {}
    for is_bound in (False, True):
        model.use_io_binding = is_bound
        results[f"text, bound: {is_bound}"] = processor.batch_decode(model.generate(features, language="en"))
    return results


@use
def fastembed(folder: Path) -> dict[str, Any]:
    library, name = importlib.import_module("fastembed"), "Xenova/all-MiniLM-L6-v2"
    kinds = importlib.import_module("fastembed.common.model_description")
    library.TextEmbedding.add_custom_model(name, kinds.PoolingType.MEAN, True, kinds.ModelSource(hf=name), 384)
    model = library.TextEmbedding(name, cache_dir=str(folder / "fastembed"))
    return {"one": list(model.embed(SENTENCE)), "many": list(model.embed(TEXTS * 10))}


@use
def magika(folder: Path) -> dict[str, Any]:
    model, files = importlib.import_module("magika").Magika(), [Path(x.__file__ or "") for x in (json, np, importlib)]
    found = [
        model.identify_bytes(json.dumps(TEXTS * 9).encode()),
        *model.identify_paths([*files, Path(sys.executable)]),
    ]
    return {"labels": [str(x.output.label) for x in found], "scores": [x.score for x in found]}


@use
def silero_vad(folder: Path) -> dict[str, Any]:
    library, audio = importlib.import_module("silero_vad"), importlib.import_module("torch").from_numpy(speech(folder))
    model = library.load_silero_vad(onnx=True)
    spans = library.get_speech_timestamps(audio, model)
    return {
        "spans": str(spans),
        "16 kHz": model.audio_forward(audio, 16000),
        "8 kHz": model.audio_forward(audio[::2], 8000),
    }


@use
def faster_whisper_vad(folder: Path) -> dict[str, Any]:
    model, audio = importlib.import_module("faster_whisper.vad").get_vad_model(), speech(folder)
    return {"one": model(audio[16384:][:512].copy()), "many": model(audio[: len(audio) // 512 * 512])}


@use
def rapidocr(folder: Path) -> dict[str, Any]:
    drawing, image = importlib.import_module("cv2"), np.full((360, 900, 3), 255, np.uint8)
    for row, text in enumerate([*TEXTS[:2], "Invoice 2041: 38.50 EUR"]):
        drawing.putText(image, text, (20, 90 + 100 * row), drawing.FONT_HERSHEY_SIMPLEX, 1.1, (0, 0, 0), 2)
    found = importlib.import_module("rapidocr").RapidOCR()(image)
    return {"texts": list(found.txts), "boxes": found.boxes, "scores": found.scores}


@use
def lightgbm(folder: Path) -> dict[str, Any]:
    """100 trees of 31 leaves, which is LightGBM's default, over 30 features."""
    x = np.random.default_rng(0).standard_normal((6000, 30), np.float32)
    if not (path := folder / "lightgbm.onnx").exists():
        tools, labels = (
            importlib.import_module("onnxmltools"),
            np.sin(x[:, :10]).sum(1) + x[:, 10] * x[:, 11] > x[:, 12],
        )
        fitted = importlib.import_module("lightgbm").LGBMClassifier(verbose=-1).fit(x[1000:], labels[1000:].astype(int))
        declared = [("x", tools.convert.common.data_types.FloatTensorType([None, 30]))]
        path.write_bytes(tools.convert_lightgbm(fitted, initial_types=declared).SerializeToString())
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    runs = [session.run(None, {"x": rows}) for rows in (x[:1], x[:1000])]
    return {"labels": np.concatenate([y for y, _ in runs]), "chances": [row[1] for _, rows in runs for row in rows]}


def _kokoro(name: str) -> dict[str, Any]:
    """The voice is seeded noise. Its phases are ill-conditioned, so the result is a magnitude spectrogram."""
    runtime, repository = importlib.import_module("onnxruntime"), "onnx-community/Kokoro-82M-v1.0-ONNX"
    vocabulary = json.loads(Path(_download(repository, "tokenizer.json")).read_text())["model"]["vocab"]
    ids = np.array([[0, *map(vocabulary.get, "h\u0259l\u02c8o\u028a w\u02c8\u025cld."), 0]])
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    session = runtime.InferenceSession(_download(repository, f"onnx/{name}.onnx"))
    audio = session.run(None, {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)})[0]
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), 1024)[::256]
    return {"spectrogram": np.abs(np.fft.rfft(frames * np.hanning(1024)))}


USES |= {"kokoro": lambda _: _kokoro("model"), "kokoro_int8": lambda _: _kokoro("model_quantized")}
