"""What a column's name suggests."""

import re

OPAQUE_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "key", "hash"}
ID_WORDS = {*OPAQUE_ID_WORDS, "code", "zip", "type", "category", "version"}
ENTITIES = "user|customer|member|visitor|account|session|order|item|product|sku|ad|campaign|creative"
QUANTITY_WORDS = {
    *("age", "amount", "bid", "cnt", "cost", "count", "days", "duration", "height", "length", "ms"),
    *("ctr", "price", "rate", "ratio", "score", "seconds", "size", "total", "width"),
}
SET_WORDS = {"tag", "tags", "genres", "interests", "keywords", "topics"}
LIST_WORDS = {*SET_WORDS, "ids", "list", "categories"}
SEQUENCE_WORDS = {
    *(
        "behavior",
        "behaviors",
        "behaviour",
        "behaviours",
        "hist",
        "history",
        "seq",
        "sequence",
        "last",
        "recent",
    ),
    *("clicked", "purchased", "seen", "viewed", "watched"),
}
TEXT_WORDS = {"query", "title", "text", "description", "headline", "caption", "search"}
TIME_WORDS = {"time", "timestamp", "ts", "datetime", "date", "dt", "hour", "day"}
FLAG_WORDS = {"is", "has", "was", "can", "flag"}


def words_of(name: str) -> list[str]:
    """Returns the lower-case words of a name in snake case or camel case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_named(name: str, words: set[str]) -> bool:
    """Returns whether the name has any of these words."""
    return not words.isdisjoint(words_of(name))


def is_named_as_id(name: str) -> bool:
    """Returns whether the last word marks an id: category_id is one, and category_price is not."""
    last = "".join(words_of(name)[-1:])
    return last in ID_WORDS or (last.endswith("id") and not re.search("bid|paid|valid|grid|^mid", last))


def is_named_as_entity(name: str) -> bool:
    """Returns whether the name is that of an entity, as user and order_no are, but not user_visits."""
    return bool(re.fullmatch(f"({ENTITIES})(no|nr|number)?", re.sub(r"[\W_]", "", name.lower())))


def is_named_as_opaque_id(name: str) -> bool:
    """Returns whether the name marks an opaque id, as user_id and userid do, but not country_code."""
    last = "".join(words_of(name)[-1:])
    return last in OPAQUE_ID_WORDS or bool(re.fullmatch(f"({ENTITIES})ids?", last))


def is_named_as_quantity(name: str) -> bool:
    """Returns whether the name marks a quantity. num_orders does, but order_num may be an order's number."""
    return is_named(name, QUANTITY_WORDS) or "num" in words_of(name)[:-1]
