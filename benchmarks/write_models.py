"""Writes the benchmark's models and their inputs. Files that are already there are kept."""

import itertools
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tr
from huggingface_hub import hf_hub_download

from benchmarks import write_serving_models as serving
from benchmarks.engines import Feeds

Writer = Callable[[Path], Feeds]
Inputs = dict[str, torch.Tensor]

SHARED_CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"  # beside some clones, and not ours to ship
EFFICIENTNET_B0 = tr.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)
LLAMA_SMALL = tr.LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=12,
    num_attention_heads=9,
    num_key_value_heads=3,
    use_cache=False,
)
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The first Harvard sentence. On some others the voice amplifies rounding until ONNX Runtime disagrees with itself.
PHONEMES = "ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks."  # noqa: RUF001


class FirstOutputs(torch.nn.Module):  # type: ignore[misc]  # torch is not type-checked
    def __init__(self, model: torch.nn.Module, names: list[str], count: int) -> None:
        super().__init__()
        self.model, self.names, self.count = model, names, count

    def forward(self, *args: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, args, strict=True)))[: self.count]


def exported(load: Callable[[], torch.nn.Module], inputs: Callable[[], Inputs], outputs: int = 1) -> Writer:
    def write(path: Path) -> Feeds:
        torch.manual_seed(0)
        feeds = inputs()
        model = FirstOutputs(load(), list(feeds), outputs).eval()
        torch.onnx.export(
            model, tuple(feeds.values()), path, input_names=list(feeds), external_data=False, verbose=False
        )
        return {name: value.numpy() for name, value in feeds.items()}

    return write


def derived(name: str, convert: Callable[[Path, Path], Feeds]) -> Writer:
    def write(path: Path) -> Feeds:
        write_all(path.parent, [name])
        return convert(path.with_stem(name), path)

    return write


def calibrated(model: torch.nn.Module) -> torch.nn.Module:
    """Fit a randomly initialised network's batch norms, so that its activations neither vanish nor explode."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def image() -> Inputs:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def text(length: int = 128) -> Inputs:
    mask = (torch.arange(length) < length - 5).long()[None]
    return {"input_ids": torch.randint(1000, 20000, (1, length)), "attention_mask": mask}


def minilm(path: Path, file: str = "onnx/model.onnx") -> Feeds:
    """The published file as it is: opset 11, with symbolic batch and sequence length."""
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    torch.manual_seed(0)
    feeds = {name: value.numpy() for name, value in text().items()}
    return feeds | {"token_type_ids": np.zeros((1, 128), np.int64)}


def piper(path: Path) -> Feeds:
    """The published voice, with its noise scales at 0 so that engines can be compared."""
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", VOICE), path)
    ids = json.loads(Path(hf_hub_download("rhasspy/piper-voices", VOICE + ".json")).read_bytes())["phoneme_id_map"]
    tokens = np.array([[ids[mark][0] for mark in "_".join(f"^{PHONEMES}$")]])
    return {"input": tokens, "input_lengths": np.array([tokens.size]), "scales": np.array([0, 1, 0], np.float32)}


def detr() -> torch.nn.Module:
    """The published weights, with the backbone's renamed from timm's ResNet-50 to transformers' own."""
    config = tr.DetrConfig(backbone_config=tr.ResNetConfig(out_features=["stage4"]), num_labels=91)
    names = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
    }
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        parts |= {f"conv{n + 1}": f"layer.{n}.convolution", f"bn{n + 1}": f"layer.{n}.normalization"}
    for stage, (old, new) in itertools.product(range(4), parts.items()):
        names[rf"layer{stage + 1}\.(\d)\.{old}"] = rf"encoder.stages.{stage}.layers.\1.{new}"
    model, report = tr.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
    )
    assert not report["missing_keys"], report["missing_keys"]
    return model


def nasnet_cifar(path: Path) -> Feeds:
    shutil.copyfile(SHARED_CASES / "nasnet_cifar.onnx", path)
    return {"image:0": np.load(SHARED_CASES / "nasnet_cifar.npz")["image"]}


MODELS: dict[str, Writer] = {
    **({"nasnet_cifar": nasnet_cifar} if (SHARED_CASES / "nasnet_cifar.onnx").exists() else {}),
    "minilm": minilm,
    "minilm_int8": lambda path: minilm(path, "onnx/model_quantized.onnx"),
    "resnet50": exported(lambda: tr.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), image),
    "mobilenetv2": exported(lambda: calibrated(tr.MobileNetV2ForImageClassification(tr.MobileNetV2Config())), image),
    "bert_base": exported(lambda: tr.AutoModel.from_pretrained("google-bert/bert-base-uncased"), text),
    "vit_base": exported(
        lambda: tr.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), image
    ),
    "distilgpt2": exported(
        lambda: tr.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False), lambda: text(32)
    ),
    "whisper_encoder": exported(
        lambda: tr.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        lambda: {"input_features": torch.randn(1, 80, 3000)},
    ),
    "resnet50_int8": derived("resnet50", serving.statically_quantized),
    "distilgpt2_cache": serving.distilgpt2_with_cache,
    "distilgpt2_cache_int4": derived("distilgpt2_cache", serving.with_int4_weights),
    "piper": piper,
    "detr": exported(detr, lambda: {"pixel_values": torch.randn(1, 3, 480, 640)}, outputs=2),
    # Other families, to check that what was tuned on the models above carries over.
    "convnext_tiny": exported(lambda: tr.ConvNextModel(tr.ConvNextConfig(layer_scale_init_value=0.5)), image),
    "efficientnet_b0": exported(lambda: calibrated(tr.EfficientNetModel(EFFICIENTNET_B0)), image),
    "segformer_b0": exported(lambda: calibrated(tr.SegformerForSemanticSegmentation(tr.SegformerConfig())), image),
    "wav2vec2_base": exported(
        lambda: tr.Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h"),
        lambda: {"input_values": torch.randn(1, 32000)},
    ),
    "swin_tiny": exported(lambda: tr.SwinModel(tr.SwinConfig(attn_implementation="eager")), image),
    "mobilevit_small": exported(lambda: calibrated(tr.MobileViTModel(tr.MobileViTConfig())), image),
    "llama_small": exported(lambda: tr.LlamaModel(LLAMA_SMALL), text),
}


def write_all(folder: Path, names: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (folder / f"{name}.npz").exists():
            feeds: dict[str, Any] = MODELS[name](folder / f"{name}.onnx")
            np.savez(folder / f"{name}.npz", **feeds)
            print("wrote", name, flush=True)
