"""The loss of the further labels, and the rows that each of them learns from."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.train.data.batch import Batch
from clickcross.train.nn.labels import FurtherLabels


def stacked_labels(labels: FurtherLabels, batch: Batch) -> torch.Tensor:
    """Returns [rows, labels]: 1, 0, or -1 where the row does not say."""
    return torch.stack([batch.labels[name] for name in labels.names], 1)


def row_weights(batch: Batch, negative_rate: float) -> torch.Tensor:
    """Returns [rows, 1]: each row's weight, times the number of rows that it stands for after down-sampling.

    The click makes do with an offset on its logit. Another label cannot, since it was not what chose the rows.
    """
    weights = torch.where(batch.clicks == 1, 1.0, 1 / negative_rate)
    return (weights if batch.weights is None else weights * batch.weights)[:, None]


def conditional_rows(labels: FurtherLabels, values: torch.Tensor) -> torch.Tensor:
    """Returns [rows, labels]: whether the row says the label, and its parent, if it has one, is 1."""
    masks = [
        value >= 0 if parent is None else (value >= 0) & (values[:, parent] == 1)
        for value, parent in zip(values.unbind(1), labels.parents, strict=True)
    ]
    return torch.stack(masks, 1)


def further_loss(
    labels: FurtherLabels, conditional: torch.Tensor, batch: Batch, negative_rate: float
) -> torch.Tensor:
    """Returns the further labels' summed logloss, given every label's conditional logits [..., rows, labels]."""
    values = stacked_labels(labels, batch)
    if labels.entire_space:
        logits = labels.unconditional(conditional)
        targets, counts = _entire_space_targets(labels, values, conditional.detach().sigmoid())
    else:
        logits = conditional
        targets = values.clamp(min=0).expand_as(logits)
        counts = conditional_rows(labels, values)
    weights = row_weights(batch, negative_rate) * counts
    return binary_cross_entropy_with_logits(
        logits[..., 1:], targets[..., 1:], weights[:, 1:], reduction="sum"
    )


def _entire_space_targets(
    labels: FurtherLabels, values: torch.Tensor, conditional: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the targets of ESMM (Ma et al. 2018, "Entire Space Multi-Task Model"), and which rows count.

    A label is 0 wherever its parent is, so it is unknown only on the other rows. Without those, its rate would seem
    too low. They count with the conditional probability that the model gives them.
    """
    targets: list[torch.Tensor] = []
    counts: list[torch.Tensor] = []
    for value, expected, parent in zip(values.unbind(1), conditional.unbind(-1), labels.parents, strict=True):
        is_known = value >= 0
        targets.append(
            torch.where(is_known, value, expected if parent is None else expected * targets[parent])
        )
        counts.append(is_known if parent is None else is_known | counts[parent])
    return torch.stack(targets, -1), torch.stack(counts, 1)
