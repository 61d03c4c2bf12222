"""The models. Each is one file here, named as in the config, that defines `Model`.

A model maps the looked-up embeddings [rows, fields, dim] to one logit per row. The network adds the linear
part. Its constructor names what it wants of `fields` and the config's `model` section.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickcross.train.layers import Crossing

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def model_class(name: str) -> "type[Crossing]":
    return import_module(f"{__name__}.{name}").Model


def build(name: str, options: Mapping[str, Any]) -> "Crossing":
    wanted = inspect.signature(model_class(name)).parameters
    return model_class(name)(**{key: value for key, value in options.items() if key in wanted})
