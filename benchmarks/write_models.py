"""Writes the benchmark's models and their inputs. Files that are already there are kept."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tr
from huggingface_hub import hf_hub_download

from benchmarks.engines import Feeds

Writer = Callable[[Path], Feeds]
Inputs = dict[str, torch.Tensor]

SHARED_CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"  # beside some clones, and not ours to ship
EFFICIENTNET_B0 = tr.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)


class FirstOutput(torch.nn.Module):  # type: ignore[misc]  # torch is not type-checked
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def exported(load: Callable[[], torch.nn.Module], inputs: Callable[[], Inputs]) -> Writer:
    def write(path: Path) -> Feeds:
        torch.manual_seed(0)
        feeds = inputs()
        model = FirstOutput(load(), list(feeds)).eval()
        torch.onnx.export(
            model, tuple(feeds.values()), path, input_names=list(feeds), external_data=False, verbose=False
        )
        return {name: value.numpy() for name, value in feeds.items()}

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
    # Other families, to check that what was tuned on the models above carries over.
    "convnext_tiny": exported(lambda: tr.ConvNextModel(tr.ConvNextConfig(layer_scale_init_value=0.5)), image),
    "efficientnet_b0": exported(lambda: calibrated(tr.EfficientNetModel(EFFICIENTNET_B0)), image),
    "segformer_b0": exported(lambda: calibrated(tr.SegformerForSemanticSegmentation(tr.SegformerConfig())), image),
    "wav2vec2_base": exported(
        lambda: tr.Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h"),
        lambda: {"input_values": torch.randn(1, 32000)},
    ),
}


def write_all(folder: Path, names: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (folder / f"{name}.npz").exists():
            feeds: dict[str, Any] = MODELS[name](folder / f"{name}.onnx")
            np.savez(folder / f"{name}.npz", **feeds)
            print("wrote", name, flush=True)
