"""What rows say of the further labels: their priors before training, and their metrics and calibration after."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from clickcross.common.labels import CLICK
from clickcross.train.data.batch import Batch
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.engine.label_losses import conditional_rows, row_weights, stacked_labels
from clickcross.train.evaluation.metrics import Metrics, StreamingMetrics
from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.embedding import Embedded
from clickcross.train.optim.priors import fit_main_effects

# A head's logit is scaled by n / (n + this), where n is the sample's rows of the label's rarer outcome.
HALF_SUPPORT_ROWS = 100
# A field with a larger prior std learns faster in proportion.
FULL_RATE_PRIOR_STD = 0.5

# A batch, with what each of the network's tables returned for it from `embed`.
EmbeddedBatch = tuple[Batch, dict[str, Embedded]]


class LabelPriors(NamedTuple):
    """What a sample of the rows says of each further label. Each tensor has a row for each."""

    biases: torch.Tensor
    head_scales: torch.Tensor
    # [labels, fields]: the prior std of each field's linear weights, in the order of `FurtherLabels.wide_fields`.
    linear: torch.Tensor

    @classmethod
    def zeros(cls, network: Network) -> "LabelPriors":
        """Returns the tensors that `estimate` fills. They are empty if the click is the only label."""
        labels = network.labels
        count, fields = (len(labels.biases), len(labels.wide_fields)) if labels else (0, 0)
        shapes = [(count,), (count,), (count, fields)]
        return cls(*map(network.bias.new_zeros, shapes))

    def estimate(
        self, network: Network, fields: Fields, sample: Sequence[Batch], negative_rate: float
    ) -> None:
        """Fills the tensors from a sample that keeps this share of the rows without a click."""
        if not (labels := network.labels):
            return
        values = [stacked_labels(labels, batch) for batch in sample]
        masks = [conditional_rows(labels, part) for part in values]
        counts = torch.cat(masks)[:, 1:]
        is_positive = counts & (torch.cat(values)[:, 1:] == 1)
        weights = torch.cat([row_weights(batch, negative_rate) for batch in sample]).double()
        # Smoothed by half a row, so that a rate is never 0 or 1.
        self.biases.copy_((((weights * is_positive).sum(0) + 0.5) / ((weights * counts).sum(0) + 1)).logit())
        rarer = torch.minimum(is_positive.sum(0), (counts & ~is_positive).sum(0))
        self.head_scales.copy_(rarer / (rarer + HALF_SUPPORT_ROWS))
        for index in range(1, len(labels.names)):
            # A row that stood for many would pass for that much evidence, so these weights ignore the sampling.
            batches = [
                Batch(
                    batch.features,
                    {CLICK: part[:, index].clamp(min=0)},
                    (row_weights(batch, 1) * mask)[:, index],
                )
                for batch, part, mask in zip(sample, values, masks, strict=True)
            ]
            prior_stds = fit_main_effects(batches, fields.dense)[1]
            self.linear[index - 1] = self.linear.new_tensor([prior_stds[name] for name in labels.wide_fields])


def label_rate_factors(prior_stds: torch.Tensor) -> torch.Tensor:
    """Returns the factors on the learning rates of a further label's linear weights.

    Training stops when the click is learned. A field with large effects must have reached them by then.
    """
    return (prior_stds / FULL_RATE_PRIOR_STD).clamp(min=1)


def metric_key(metric: str, label: str) -> str:
    """Returns a metric's key in a validation curve: `auc` for the click, and `auc_NAME` for a further label."""
    return metric if label == CLICK else f"{metric}_{label}"


def label_metrics(network: Network, batches: Iterable[EmbeddedBatch], group: ProcessGroup) -> Metrics:
    """Returns each label's metrics among all the ranks' rows that say it."""
    labels = network.labels
    assert labels
    totals = [StreamingMetrics(network.bias.device) for _ in labels.names]
    for batch, embedded in batches:
        values = stacked_labels(labels, batch)
        logits = labels.unconditional(network.conditional_logits(batch.features, embedded))
        _add(totals, logits, values, row_weights(batch, 1) * (values >= 0))
    return {
        metric_key(metric, name): value
        for name, total in zip(labels.names, totals, strict=True)
        for metric, value in total.result(group).items()
    }


def calibration_shifts(
    network: Network, batches: Iterable[EmbeddedBatch], group: ProcessGroup, negative_rate: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what to add to each label's conditional logits for a calibration of 1, and its number of positives."""
    labels = network.labels
    assert labels
    totals = [StreamingMetrics(network.bias.device) for _ in labels.names]
    positives = torch.zeros_like(labels.head_scales)
    for batch, embedded in batches:
        values = stacked_labels(labels, batch)
        counts = conditional_rows(labels, values)
        logits = network.conditional_logits(batch.features, embedded)
        _add(totals, logits, values, row_weights(batch, negative_rate) * counts)
        positives += (row_weights(batch, 1) * (counts & (values == 1))).sum(0)
    group.all_reduce(positives)
    return positives.new_tensor([total.calibration_shift(group, 1)[0] for total in totals]), positives


def _add(
    totals: Sequence[StreamingMetrics], logits: torch.Tensor, values: torch.Tensor, weights: torch.Tensor
) -> None:
    for index, total in enumerate(totals):
        total.add(logits[:, index], values[:, index].clamp(min=0), weights[:, index])
