"""Picks a model's columns out of a caller's records, whose keys may be spelled otherwise or left out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from typing import Any

from clickcross.common.columns import loose_key, match_column, require_column
from clickcross.common.errors import InputError


def columns_of_records(
    records: Sequence[Any], names: Sequence[str], on_absent: Callable[[str], None]
) -> list[list[Any]]:
    """Returns a list of values for each name. A value that a record lacks is missing.

    `on_absent` is called with each name that no record has. Raises `InputError` as `respelled` does.
    """
    if len(records) > 1 and type(records[0]) is dict:
        # Records from one parser share their keys, and a dict lookup is fastest with the identical object.
        interned = {key: key for key in records[0]}
        names = list(map(interned.get, names, names))
    values: list[Any] = []
    if set(map(type, records)) <= {dict}:
        # With one name, itemgetter would give no tuple.
        getter = itemgetter(*names, *names[:1])
        with suppress(KeyError):
            for record in records:
                values += getter(record)
            return [values[position :: len(names) + 1] for position in range(len(names))]
    records, present = respelled(records, names)
    for name in set(names) - present:
        on_absent(name)
    values.clear()
    for record in records:
        values += map(record.get, names)
    return [values[position :: len(names)] for position in range(len(names))]


def respelled(records: Sequence[Any], names: Sequence[str]) -> tuple[Sequence[dict[Any, Any]], set[str]]:
    """Returns the records as dicts in which the names are spelled exactly, and the names that any of them has.

    Keys are matched as by `match_column`.

    Raises:
        InputError: A record is not a mapping, or has keys but none of the names.
    """
    if set(map(type, records)) <= {dict}:
        keys = set[Any]().union(*records)
        others = keys.difference(names)
        if not others or not (_any_resembles(others, names) or any(map(others.issuperset, records))):
            return records, keys - others
    matched = []
    match = cache(partial(match_keys, names))
    for record in records:
        mapping = as_mapping(record)
        # A pandas Series iterates over its values.
        spelled = tuple(mapping.keys())
        matched.append({name: mapping[key] for name, key in match(spelled).items()})
        if not matched[-1] and spelled:
            require_column(names[0], list(map(str, spelled)), "a record to score")
    return matched, set[str]().union(*matched)


def as_mapping(record: Any) -> Mapping[Any, Any]:
    """Returns a dict, a Spark row or a pandas Series as a mapping. Raises `InputError` for anything else."""
    if not hasattr(mapping := record.asDict() if hasattr(record, "asDict") else record, "items"):
        raise InputError(f"A record to score must map names to values, not be {record!r}.")
    return mapping


def match_keys(names: Sequence[str], keys: Iterable[Any]) -> dict[str, Any]:
    """Returns the key that each name matches, for the names that match one."""
    spelled = {str(key): key for key in keys}
    exact = {name: spelled.pop(name) for name in names if name in spelled}
    if not spelled or not _any_resembles(spelled, names):
        return exact
    found = {name: match_column(name, spelled) for name in names if name not in exact}
    return exact | {name: spelled[text] for name, text in found.items() if text is not None}


def _any_resembles(keys: Collection[Any], names: Sequence[str]) -> bool:
    return not set(map(loose_key, names)).isdisjoint(map(loose_key, map(str, keys)))
