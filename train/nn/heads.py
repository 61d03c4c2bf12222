"""The heads that give each label a logit from one model's inputs and last hidden layer."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from clickcross.train import models
from clickcross.train.layers import Crossing, Deep, Jagged, Linear, Logit, Mlp
from clickcross.train.settings import ModelSettings

# `hidden` is what the running model's `Logit` layers have read. A server's threads share a model, so the model cannot
# hold it, and torch's compiler cannot follow a `ContextVar`.
_running = threading.local()


class SharedBottom(nn.Module):
    """A tower for each further label (Caruana 1997, "Multitask Learning"). The click's is the model's own last layer.

    logit_k = tower_k(h)
    """

    def __init__(self, inputs: int, labels: int, settings: ModelSettings) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            Deep(inputs, settings.head_hidden, settings.dropout) for _ in range(labels - 1)
        )
        self.input_layers: list[Any] = [tower.get_submodule("0.0") for tower in self.towers]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, inputs] -> [rows, labels], with zeros for the click."""
        logits = [tower(hidden) for tower in self.towers]
        return torch.stack([torch.zeros_like(logits[0]), *logits], 1)


class MultiGateMixture(nn.Module):
    """MMoE (Ma et al. 2018, "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts").

    logit_k = tower_k(sum over experts e of softmax(G_k h)_e ReLU(W_e h + b_e))
    """

    def __init__(self, inputs: int, labels: int, settings: ModelSettings) -> None:
        super().__init__()
        self._shape = (settings.head_experts, settings.head_hidden[0])
        self.experts = Mlp(inputs, [settings.head_experts * settings.head_hidden[0]])
        self.gates = nn.ModuleList(Linear(inputs, settings.head_experts, bias=False) for _ in range(labels))
        self.towers = nn.ModuleList(
            Deep(self._shape[1], settings.head_hidden, settings.dropout) for _ in range(labels)
        )
        self.input_layers: list[Any] = [self.experts[0], *self.gates]

    def forward(self, hidden: torch.Tensor, labels: int | None = None) -> torch.Tensor:
        """[rows, inputs] -> [rows, labels], for the first `labels` of them, by default all."""
        experts = self.experts(hidden).unflatten(1, self._shape)
        logits = [
            tower((gate(hidden).softmax(1)[:, :, None] * experts).sum(1))
            for gate, tower in list(zip(self.gates, self.towers, strict=True))[:labels]
        ]
        return torch.stack(logits, 1)


class ModelWithHeads(nn.Module):
    """A model and its heads. Called as the model is, it gives the click's logits [rows].

        logit_k = scale_k model(x0) + head_k(h), with scale_click = 1

    h is x0 followed by the last hidden layer, which is what a built-in model's `Logit` layers read. That layer alone
    would lose what the click has no use for. A user's model gives only x0, since its `Logit` layers may score other
    things than rows. A model with no embeddings has no heads.
    """

    def __init__(self, model: Crossing, inputs: int, labels: int, settings: ModelSettings) -> None:
        """`inputs` is the width of x0, and `labels` counts the click."""
        super().__init__()
        self.model = model
        self.micro_batch_rows = model.micro_batch_rows
        self.embedding_defaults = model.embedding_defaults
        width = inputs + (_record_last_hidden(model) if settings.name in models.NAMES else 0)
        heads = MultiGateMixture if settings.heads == "mmoe" else SharedBottom
        self.heads = heads(width, labels, settings) if width else None
        self.scales = nn.Parameter(torch.zeros(labels - 1))

    def optional_inputs(self) -> list[nn.Linear]:
        """Returns the model's, and with them the heads' first layers, which read x0 too."""
        layers = self.model.optional_inputs()
        return [*layers, *self.heads.input_layers] if layers and self.heads else layers

    def forward(self, embedded: torch.Tensor, *unpooled: Mapping[str, Jagged]) -> torch.Tensor:
        if not isinstance(self.heads, MultiGateMixture):
            return self.model(embedded, *unpooled)
        logits, hidden = self._bottom(embedded, *unpooled)
        return logits + self.heads(hidden, labels=1)[:, 0]

    def all_labels(self, embedded: torch.Tensor, *unpooled: Mapping[str, Jagged]) -> torch.Tensor:
        """Returns every label's logits, [rows, labels]."""
        logits, hidden = self._bottom(embedded, *unpooled)
        logits = logits[:, None] * nn.functional.pad(self.scales, (1, 0), value=1.0)
        return logits + self.heads(hidden) if self.heads else logits

    def _bottom(
        self, embedded: torch.Tensor, *unpooled: Mapping[str, Jagged]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the model's logits, and h."""
        hidden: list[torch.Tensor] = []
        _running.hidden = hidden
        try:
            logits = self.model(embedded, *unpooled)
        finally:
            _running.hidden = None
        return logits, torch.cat([embedded.flatten(1), *hidden], 1)


class _RecordingLogit(Logit):
    """A `Logit` that hands its input to the heads."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if (hidden := getattr(_running, "hidden", None)) is not None:
            hidden.append(x)
        return super().forward(x)


def _record_last_hidden(model: Crossing) -> int:
    """Replaces the model's `Logit` layers by recording ones, and returns the total width of their inputs."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Logit)}
    for path, layer in layers.items():
        recording = _RecordingLogit(layer.in_features)
        recording.weight = layer.weight
        model.set_submodule(path, recording)
    return sum(layer.in_features for layer in layers.values())
