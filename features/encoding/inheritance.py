"""The options that a feature takes from another: from its vocabulary's owner, or from its main list."""

from collections.abc import Mapping

from clickcross.common.errors import suggestion
from clickcross.features.kinds import Feature


def with_inherited_options(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns the features, each with the options that it inherits filled in.

    Raises:
        ValueError: A feature cannot share what it names, or sets an option against the one that it inherits.
    """
    return {name: _inheriting(name, features) for name in features}


def _inheriting(name: str, features: Mapping[str, Feature]) -> Feature:
    feature = features[name]
    if owner := feature.owner:
        if owner not in features:
            raise ValueError(
                f"{name!r} shares {owner!r}, which is not a feature. {suggestion(owner, features)}"
            )
        if why := "is the feature itself" if owner == name else feature.owner_error(features[owner]):
            raise ValueError(f"{name!r} cannot share the embeddings of {owner!r}, which {why}.")
    inherited = {}
    for source, options in feature.inherited_options.items():
        for option in options:
            inherited[option] = getattr(features[source], option)
            if getattr(feature, option) not in (
                inherited[option],
                type(feature).model_fields[option].default,
            ):
                raise ValueError(f"{name!r} takes its {option} from {source!r}. Set it there.")
    return feature.model_copy(update=inherited) if inherited else feature
