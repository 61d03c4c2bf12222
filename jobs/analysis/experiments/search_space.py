"""The settings that `tune` may change, and the values that it tries for each."""

import inspect
from collections.abc import Sequence
from typing import Any

from clickcross.train.models import NAMES
from clickcross.train.nn.model_loader import model_class
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings, TrainSettings

# Sizes, rates and penalties are tried at these multiples of their current value.
SIZE_FACTORS = {
    "embedding_dim": (0.25, 0.5, 1, 2, 4),
    "field_dim": (0.5, 1, 2),
    "hidden": (0.125, 0.25, 0.5, 1, 2),
    "cin_layers": (0.5, 1, 2),
    "cross_layers": (1 / 3, 2 / 3, 1, 4 / 3, 2),
    "lcn_layers": (1 / 3, 2 / 3, 1, 4 / 3),
    "ecn_layers": (1 / 3, 2 / 3, 1, 4 / 3),
    "rank": (0.25, 0.5, 1, 2),
}
RATE_FACTORS = (0.1, 0.3, 1, 3, 10)
PENALTY_FACTORS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
DROPOUTS = (0.0, 0.1, 0.2, 0.3, 0.5)

# For each dotted key of the config, its values in ascending order. The current one is among them.
SearchSpace = dict[str, list[Any]]


def search_space(model: ModelSettings, train: TrainSettings, network: Network) -> SearchSpace:
    """Returns the values to try for each setting that has an effect on this network."""
    space: SearchSpace = {}
    for option in _options_in_use(model, network):
        current = getattr(model, option)
        if option == "dropout":
            space["model.dropout"] = sorted({*DROPOUTS, current})
        elif option in SIZE_FACTORS and isinstance(current, int | list):
            space[f"model.{option}"] = _scaled_sizes(current, SIZE_FACTORS[option])
    has_linear_part = bool(network.wide.names or network.pairs)
    dense_weights = [*network.model.parameters(), *network.deep.parameters()]
    for option, factors, has_effect in (
        ("dense_rate", RATE_FACTORS, any(weight.requires_grad for weight in dense_weights)),
        ("linear_rate", RATE_FACTORS, has_linear_part),
        ("linear_l2", PENALTY_FACTORS, has_linear_part),
        ("embedding_rate", RATE_FACTORS, "deep" in network.tables),
        ("embedding_l2", PENALTY_FACTORS, "deep" in network.tables),
    ):
        if has_effect:
            current = getattr(train, option)
            centre = current or TrainSettings.model_fields[option].default
            others = (float(f"{centre * factor:.2g}") for factor in factors if factor != 1 or not current)
            space[f"train.{option}"] = sorted({current, *others})
    return space


def _options_in_use(model: ModelSettings, network: Network) -> list[str]:
    """Returns the keys of the `model` section that the model reads."""
    crossing = model_class(model.name)
    if crossing.options_class:
        read = set(crossing.options_class.model_fields)
    else:
        read = set(inspect.signature(crossing).parameters)
        read |= {"embedding_dim"} if "deep" in network.tables else set()
    # For a user's own model, model.options wins over the section's keys.
    shadowed = {} if model.name in NAMES else model.options
    return [option for option in ModelSettings.model_fields if option in read and option not in shadowed]


def _scaled_sizes(current: int | list[int], factors: Sequence[float]) -> list[Any]:
    """Returns the distinct multiples of a size, or of a list of layers' sizes."""
    sizes = current if isinstance(current, list) else [current]
    scaled = sorted({tuple(max(1, round(size * factor)) for size in sizes) for factor in factors})
    return [list(entry) if isinstance(current, list) else entry[0] for entry in scaled]
