"""The GPU benchmarks' networks in PyTorch, with seeded weights: speed does not depend on them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn


@dataclass
class Network:
    module: nn.Module
    inputs: tuple[torch.Tensor, ...]

    def export(self, path: Path, dtype: torch.dtype = torch.float32) -> Path:
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in self.inputs)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self.module.to(dtype), inputs, str(path), opset_version=17, dynamo=False
            )
        return path


class ClickThrough(nn.Module):
    """Embeddings of 26 categories, their pairwise products with the dense features, and an MLP."""

    TABLES, ROWS, WIDTH, DENSE = 26, 10_000, 32, 13

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        self.bottom = self._mlp(self.DENSE, 512, 256, self.WIDTH)
        features = self.TABLES + 1
        self.top = self._mlp(self.WIDTH + features * (features - 1) // 2, 1024, 512, 256)
        self.last = nn.Linear(256, 1)
        rows, columns = torch.tril_indices(features, features, -1)
        self.register_buffer("pairs", rows * features + columns)

    @staticmethod
    def _mlp(*sizes: int) -> nn.Module:
        layers = [(nn.Linear(*sizes[i : i + 2]), nn.ReLU()) for i in range(len(sizes) - 1)]
        return nn.Sequential(*(layer for pair in layers for layer in pair))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        own = self.bottom(dense)
        bags = [table(ids[i]).sum(1) for i, table in enumerate(self.tables)]
        features = torch.stack([own, *bags], 1)
        products = (features @ features.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.sigmoid(self.last(self.top(torch.cat([own, products / self.WIDTH], 1))))


class _FirstOutput(nn.Module):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.inner(*inputs)[0]


class _Encoder(nn.Module):
    """BERT with its mask made plainly, since the library's way waits for the GPU."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> Any:
        hidden = self.bert.embeddings(input_ids=ids, token_type_ids=types)
        bias = (1 - mask[:, None, None, :].to(hidden.dtype)) * -10_000
        return self.bert.encoder(hidden, attention_mask=bias)[0]


def click_through(batch: int = 64) -> Network:
    torch.manual_seed(0)
    ids = torch.randint(ClickThrough.ROWS, (ClickThrough.TABLES, batch, 4))
    return Network(ClickThrough().eval(), (torch.randn(batch, ClickThrough.DENSE), ids))


def resnet50() -> Network:
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
        # As after training, a block's branch is smaller than its shortcut. Else errors explode.
        if hasattr(layer, "shortcut"):
            nn.init.constant_(layer.layer[-1].normalization.weight, 0.2)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return Network(_FirstOutput(model).eval(), (torch.randn(1, 3, 224, 224),))


def minilm() -> Network:
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    ids = torch.randint(1000, 30000, (1, 128))
    return Network(_Encoder(BertModel(config)).eval(), (ids, torch.ones_like(ids), ids * 0))
