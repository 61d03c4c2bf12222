"""The `source` section of a config: where the logs are, how to read them, and their label and time columns."""

import codecs
import re
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from clickcross.common.columns import name_key
from clickcross.common.errors import suggestion
from clickcross.common.fingerprint import fingerprint
from clickcross.common.settings import Duration, StoredSettings, as_timedelta
from clickcross.features.parsing.times import DIGIT_PATTERNS, NAMED_FORMATS
from clickcross.features.parsing.times.strptime import steps_of

LOGS_VIEW = "logs"
# The value of `quote` or `escape` for a file that has none.
NONE = "none"


def _separator(text: str) -> str:
    # A shell passes a tab or Ctrl-A on as an escape, such as \t or \x01.
    text = re.sub(r"\\(t|x[0-7][0-9a-fA-F]|u00[0-7][0-9a-fA-F]|0[0-7]{2})", _unescaped, text)
    if not text or set(text) & set('\0\r\n"'):
        raise ValueError(f"it should be one or more characters, and no quote or line break, not {text!r}.")
    return text


def _unescaped(match: re.Match[str]) -> str:
    return codecs.decode(match[0], "unicode_escape")


def _dialect_character(text: str) -> str:
    if text and text != NONE and not re.fullmatch(r"[!-~]", text):
        raise ValueError(f"it should be one ASCII character, or {NONE}, not {text!r}.")
    return text or NONE


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"unknown text encoding {name!r}") from None


def _as_list(entry: object) -> object:
    """Returns the entry as a list of texts. YAML reads NULL as None, and yes as a boolean."""
    entries = entry if isinstance(entry, list | tuple) else [entry]
    if None in entries:
        raise ValueError('put it in quotes, as in "NULL".')
    return [str(value).lower() if isinstance(value, bool) else value for value in entries]


Separator = Annotated[str, AfterValidator(_separator)]
DialectCharacter = Annotated[str, AfterValidator(_dialect_character)]
TextEncoding = Annotated[str, AfterValidator(_encoding)]
Texts = Annotated[list[str], BeforeValidator(_as_list)]


class SideTable(StoredSettings):
    """A table that `source.sql` may join to the logs."""

    # Either a path of files, or a table's name in Spark's catalog.
    path: str = ""
    table: str | None = None
    # With {date} in the path, the files of this many later dates are read too, as they arrive.
    days_after: int = Field(0, ge=0, le=90)
    header: bool = True
    separator: Separator | None = None
    quote: DialectCharacter | None = None
    escape: DialectCharacter | None = None
    # These two default to those of the logs.
    null: Texts | None = None
    encoding: TextEncoding | None = None

    always_stored = "days_after header"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_path_or_table(self.path, self.table)
        if self.days_after and "{date}" not in (self.table or self.path):
            raise ValueError("days_after needs {date} in the path.")
        return self


def _require_path_or_table(path: str, table: str | None) -> None:
    if path and table:
        raise ValueError("it needs either a path or a table, not both.")
    if not path and not table:
        raise ValueError("it needs either a path or a table.")
    if table and not re.fullmatch(r"\w+(\.\w+){0,2}(/.+)?", table):
        raise ValueError(f"table should be a name such as db.clicks, not {table!r}.")


def _as_section(entry: object) -> object:
    return {"path": entry} if isinstance(entry, str) else entry


class Source(StoredSettings):
    """The click logs: their location, their format, and the columns with special roles."""

    # Either a path of files, or a table's name in Spark's catalog.
    path: str = ""
    table: str | None = None
    label: str
    # The label's values for a click, where it is not binary by its spelling.
    positive: Texts = Field(default_factory=list)
    time: str | None = None
    time_format: str | None = None
    timezone: str = "UTC"
    header: bool = True
    separator: Separator | None = None
    quote: DialectCharacter | None = None
    escape: DialectCharacter | None = None
    null: Texts = Field(default_factory=list)
    encoding: TextEncoding = "utf-8"
    max_reject_share: float = Field(0.01, ge=0, le=1)
    weight: str | None = None
    # Of the rows of one day that share a value in this column, only the first stays.
    unique: str | None = None
    sql: str | None = Field(None, min_length=1)
    tables: dict[str, Annotated[SideTable, BeforeValidator(_as_section)]] = Field(default_factory=dict)
    label_delay: Duration = "0s"

    always_stored = (
        "time time_format timezone header separator encoding max_reject_share weight unique sql tables "
        "label_delay"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_path_or_table(self.path, self.table)
        if as_timedelta(self.label_delay) and not self.time:
            raise ValueError("label_delay needs a time column.")
        if self.tables and not self.sql:
            raise ValueError("tables are only read by sql, and there is none.")
        for name in self.tables:
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() == LOGS_VIEW:
                raise ValueError(
                    f"a table's name is letters, digits and _, other than {LOGS_VIEW}; not {name!r}."
                )
        return self

    @property
    def roles(self) -> list[str]:
        """The columns that every file must have."""
        return [column for column in (self.label, self.time, self.weight, self.unique) if column]

    @property
    def query_words(self) -> list[str]:
        """The words of the SQL step, which include the columns that it reads."""
        return re.findall(r"[^\W\d]\w*", self.sql or "")

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            hint = suggestion(name, sorted(available_timezones()))
            raise ValueError(f"unknown time zone {name!r}. {hint}") from None
        return name

    @field_validator("time_format")
    @classmethod
    def _usable_format(cls, name: str | None) -> str | None:
        if name is None or name in NAMED_FORMATS or name in DIGIT_PATTERNS:
            return name
        if "%" not in name:
            raise ValueError(
                f"{name!r} is not a named format or % pattern. {suggestion(name, NAMED_FORMATS)}"
            )
        try:
            steps_of(name)
        except ValueError as error:
            raise ValueError(f"{name!r} is not a usable pattern: {error}") from None
        return name

    def for_table(self, name: str) -> "Source":
        """Returns a copy with the settings by which this side table's files are read."""
        table = self.tables[name]
        overrides = table.model_dump(include={"null", "encoding"})
        return self.model_copy(
            update={key: getattr(table, key) for key in ("header", "separator", "quote", "escape")}
            | overrides
        )

    def meaning(self) -> str:
        """Returns a digest of what the label and the time mean. Rows that differ in it cannot share a model."""
        return fingerprint(
            name_key(self.label), self.time and (name_key(self.time), self.timezone), *self.positive
        )

    def query(self) -> str:
        """Returns a digest of the settings that decide which rows a parsed file gives, and what they hold."""
        return fingerprint(self.sql and self.sql.split(), self.weight, self.unique)
