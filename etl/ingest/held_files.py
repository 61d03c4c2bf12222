"""Held files: why a log file is kept out of `events` until it changes or a user decides."""

import logging
import shlex
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from clickcross.etl.ingest.commit import commit_events, finish_commit
from clickcross.etl.ingest.dedup.redelivered_files import Duplicate
from clickcross.etl.ingest.deliveries import Delivery, Hold
from clickcross.etl.ingest.load.corrupt_files import CorruptFile
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.storage.warehouse import Warehouse

log = logging.getLogger(__name__)


class HoldReason(NamedTuple):
    """What is wrong with a file, what the user can do, and the days that are quarantined meanwhile."""

    why: str
    remedy: str
    days: Sequence[str]
    is_readable: bool = True
    # The other files that have its rows.
    overlaps: Sequence[str] = ()


def corrupt_file_reason(corrupt: CorruptFile, file: SourceFile, previous: Delivery | None) -> HoldReason:
    """Returns the reason to hold a file that cannot be read, with the best guess at its days."""
    days = previous.main_days if previous else corrupt.days
    if file.day:
        days = [str(file.day)]
    elif not days and file.likely_day:
        days = [str(file.likely_day)]
    return HoldReason(corrupt.why, "Mend it", days, is_readable=False)


def duplicate_file_reason(duplicate: Duplicate, delivery: Delivery) -> HoldReason:
    """Returns the reason to hold a file whose rows would count twice, or were retracted."""
    remedy = "Keep one copy of those rows" if duplicate.other_files else "Deliver it without them"
    return HoldReason(duplicate.why, remedy, delivery.main_days, overlaps=duplicate.other_files)


def data_loss_reason(
    previous: Delivery, current: Delivery, staged: Collection[Delivery]
) -> HoldReason | None:
    """Returns a reason to hold a re-delivered file that looks truncated, or like another file of the same name.

    Args:
        previous: The version whose rows would be replaced.
        current: The new version.
        staged: All the files of this commit. If another has the previous version's days, the log was rotated.
    """
    is_rotated = any(other.days.keys() >= set(previous.main_days) for other in staged if other is not current)
    if is_rotated or not previous.rows:
        return None
    name = current.name
    if not current.size or (current.size < previous.size and previous.ends_whole and not current.ends_whole):
        why = f"{name} is cut short: it has {current.size:,} bytes of the {previous.size:,} that it had."
        return HoldReason(why, "Deliver it again", previous.main_days)
    if (
        previous.reading == current.reading
        and 2 * current.rows >= previous.rows
        and current.main_days[0] > previous.main_days[-1]
    ):
        why = (
            f"{name} now holds {current.main_days[0]}, and would delete its rows of {previous.main_days[-1]}."
        )
        return HoldReason(why, "To keep both, give it a name of its own", current.main_days)
    return None


def explain_hold(name: str, hold: Hold) -> str:
    """Returns a message that says why a file is held, and the commands that resolve it."""
    retract = f"`clickcross ingest --retract {shlex.quote(name)}`"
    sentences = [f"{hold.why.rstrip('.')}. {hold.remedy}, or go on without it: {retract}."]
    if hold.days:
        first = hold.days[0]
        if hold.is_readable:
            sentences.append(f"If it is right as it is: `clickcross days accept {first}`.")
        days = f"{first} to {hold.days[-1]}" if len(hold.days) > 1 else first
        sentences.append(f"Until then, nothing of {days} is learned.")
    return " ".join(sentences)


def decide_holds(warehouse: Warehouse, day: str, decision: Literal["accepted", "skipped"]) -> None:
    """Applies a user's decision about a day to the held files that quarantine it.

    A file that can be read is accepted for all its days at once. Otherwise its other days stay quarantined.
    """
    before = finish_commit(warehouse)
    after = before.model_copy(deep=True)
    for name, hold in after.holds.items():
        if day not in hold.days:
            continue
        if decision == "accepted" and not hold.is_readable:
            log.warning("%s stays out, and the day is learned without it. %s", name, hold.why)
        if len(hold.days) == 1 or (hold.is_readable and decision == "accepted"):
            hold.decision = decision
        else:
            hold.days.remove(day)
    if after != before:
        commit_events(warehouse, before, after)
