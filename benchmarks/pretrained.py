"""Pretrained networks from the Hugging Face hub, exported to ONNX with open sizes.

Inputs, outputs and dimensions have the names that Hugging Face's own exporter gives them.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from models import FOLDER, exported

from tvmpack import telemetry

BATCH = {0: "batch_size"}
TEXT = {0: "batch_size", 1: "sequence_length"}


def resnet18() -> Path:
    def network() -> Any:
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
        model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
        weights = _checkpoint("timm/resnet18.a1_in1k")
        model.classifier[1].load_state_dict(_below(weights, "fc."))
        body = {name: value for name, value in weights.items() if not name.startswith("fc.")}
        model.resnet.load_state_dict(_from_timm(body))
        return model

    return _of_images("resnet18_batch", network, ["logits"])


def resnet50() -> Path:
    network = _loader("ResNetForImageClassification", "microsoft/resnet-50")
    return _of_images("resnet50_batch", network, ["logits"])


def vit() -> Path:
    network = _loader("ViTForImageClassification", "google/vit-base-patch16-224")
    return _of_images("vit", network, ["logits"])


def dinov2() -> Path:
    network = _loader("Dinov2Model", "facebook/dinov2-small")
    return _of_images("dinov2", network, ["last_hidden_state", "pooler_output"])


def detr() -> Path:
    def network() -> Any:
        from transformers import ResNetConfig

        # The checkpoint's backbone is timm's, which needs torchvision. This is the same network.
        repo, backbone = "facebook/detr-resnet-50", ResNetConfig(out_features=["stage4"])
        model = _loader("DetrForObjectDetection", repo, backbone_config=backbone)()
        weights = _below(_checkpoint(repo), "model.backbone.conv_encoder.model.")
        model.model.backbone.model.load_state_dict(_from_timm(weights))
        return model

    axes = {**BATCH, 2: "height", 3: "width"}
    return _of_images("detr", network, ["logits", "pred_boxes"], axes)


def quantised_minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def quantised_resnet50() -> Path:
    """In QDQ form: calibrated on noise; the weights fill int8, with a scale for each filter."""
    path = FOLDER / "resnet50_qdq.onnx"
    if path.exists():
        return path
    import numpy as np

    telemetry.onnxruntime()
    quantization = import_module("onnxruntime.quantization")
    random = np.random.default_rng(0)
    images = ({"pixel_values": random.standard_normal((1, 3, 224, 224), "f4")} for _ in range(8))

    class Images(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(images, None)

    partial = path.with_suffix(".partial")
    # With int8 activations, ONNX Runtime on x86 leaves a third of the convolutions in floats.
    activations = quantization.QuantType.QUInt8
    quantization.quantize_static(
        resnet50(), partial, Images(), per_channel=True, activation_type=activations
    )
    return partial.rename(path)


def distilbert() -> Path:
    def prepare() -> Any:
        import torch

        model = _loader("DistilBertModel", "distilbert/distilbert-base-uncased")()
        ids, mask = torch.ones(2, 9, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64)
        mask[0, -2:] = 0
        return model, lambda *inputs: model(*inputs).last_hidden_state, (ids, mask)

    inputs = {"input_ids": TEXT, "attention_mask": TEXT}
    return exported("distilbert", prepare, inputs, {"last_hidden_state": TEXT})


def distilgpt2() -> Path:
    layers = 6
    names = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]

    def prepare() -> Any:
        import torch
        from transformers import DynamicCache

        model = _loader("GPT2LMHeadModel", "distilbert/distilgpt2")()

        def step(ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
        mask[0, 0] = 0
        past = [torch.zeros(2, 12, 5, 64) for _ in names]
        return model, step, (ids, mask, ids.clone(), *past)

    total = "past_sequence_length + sequence_length"
    inputs = {"input_ids": TEXT, "attention_mask": {**BATCH, 1: total}, "position_ids": TEXT}
    inputs |= {f"past_key_values.{name}": {**BATCH, 2: "past_sequence_length"} for name in names}
    outputs = {"logits": TEXT} | {f"present.{name}": {**BATCH, 2: total} for name in names}
    return exported("distilgpt2", prepare, inputs, outputs)


_whisper = "WhisperForConditionalGeneration", "openai/whisper-tiny"


def whisper_encoder() -> Path:
    def prepare() -> Any:
        import torch

        model = _loader(*_whisper)().model.encoder
        return model, lambda sound: model(sound).last_hidden_state, (torch.zeros(2, 80, 3000),)

    inputs, outputs = {"input_features": BATCH}, {"last_hidden_state": BATCH}
    return exported("whisper_encoder", prepare, inputs, outputs)


def whisper_decoder() -> Path:
    def prepare() -> Any:
        import torch

        model = _loader(*_whisper)()

        def decode(ids: Any, heard: Any) -> Any:
            # Without a mask it looks for packed sequences, which cannot be exported.
            text = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
            return model(**text, encoder_outputs=(heard,), use_cache=False).logits

        return model, decode, (torch.ones(2, 5, dtype=torch.int64), torch.zeros(2, 1500, 384))

    inputs = {"input_ids": TEXT, "encoder_hidden_states": BATCH}
    return exported("whisper_decoder", prepare, inputs, {"logits": TEXT})


def _loader(kind: str, repo: str, **settings: Any) -> Callable[[], Any]:
    def load() -> Any:
        import transformers

        transformers.logging.set_verbosity_error()  # it lists each weight that goes unused
        return getattr(transformers, kind).from_pretrained(repo, **settings)

    return load


def _of_images(
    name: str, network: Callable[[], Any], outputs: list[str], axes: dict[int, str] = BATCH
) -> Path:
    def prepare() -> Any:
        import torch

        model = network()

        def forward(pixels: Any) -> Any:
            result = model(pixels)
            return tuple(result[output] for output in outputs)

        return model, forward, (torch.zeros(2, 3, 224, 224),)

    return exported(name, prepare, {"pixel_values": axes}, dict.fromkeys(outputs, BATCH))


def _checkpoint(repo: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download(repo, "model.safetensors"))


def _below(weights: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): value for k, value in weights.items() if k.startswith(prefix)}


def _from_timm(weights: dict[str, Any]) -> dict[str, Any]:
    """A ResNet's weights under the names that transformers has for them."""
    kinds = {"conv": "convolution", "bn": "normalization"}

    def renamed(name: str) -> str:
        name = re.sub(r"^(conv|bn)1", lambda m: f"embedder.embedder.{kinds[m[1]]}", name)
        name = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", name)
        name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{kinds[m[1]]}", name)
        name = name.replace("downsample.0", "shortcut.convolution")
        return name.replace("downsample.1", "shortcut.normalization")

    return {renamed(name): value for name, value in weights.items()}
