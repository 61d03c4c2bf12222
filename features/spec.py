"""The features and crosses that a config asks for."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from clickcross.features.columns import first_repeat
from clickcross.features.errors import suggestion
from clickcross.features.fingerprint import fingerprint
from clickcross.features.kinds import KINDS, Feature
from clickcross.features.settings import Settings


def _of_its_kind(entry: Any) -> Feature:
    if isinstance(entry, Feature):
        return entry
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ValueError(f"a feature needs a type, as in {{type: id}}. Types: {', '.join(KINDS)}.")
    if entry["type"] not in KINDS:
        raise ValueError(f"unknown type {entry['type']!r}. {suggestion(entry['type'], KINDS)}")
    return KINDS[entry["type"]].model_validate(entry)


class Cross(Settings):
    of: list[str] = Field(min_length=2)
    buckets: int = Field(100_000, ge=2, le=1 << 30)


class Spec(Settings):
    features: dict[str, Annotated[SerializeAsAny[Feature], BeforeValidator(_of_its_kind)]] = Field(
        min_length=1
    )
    crosses: dict[str, Cross] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent_names(self) -> Self:
        if repeated := first_repeat(self.fields):
            raise ValueError(f"{repeated!r} names more than one feature or cross (letter case aside).")
        for name, cross in self.crosses.items():
            for member in cross.of:
                if member not in self.features:
                    hint = suggestion(member, self.features)
                    raise ValueError(f"the cross {name!r} uses {member!r}, which is no feature. {hint}")
        return self

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(include={"features", "crosses"}))

    @property
    def fields(self) -> list[str]:
        """The features, then the crosses: the order of a row's ids."""
        return [*self.features, *self.crosses]

    def column_of(self, feature: str) -> str:
        return self.features[feature].column or feature

    @property
    def columns(self) -> list[str]:
        """The source columns that the features read."""
        return list(dict.fromkeys(map(self.column_of, self.features)))
