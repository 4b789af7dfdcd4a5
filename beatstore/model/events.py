"""What a transaction notes as it works, to be logged and signalled once it has committed."""

import enum
from typing import Any, NamedTuple


class EventKind(enum.StrEnum):
    """The comments say what an event's `row` is."""

    # A TriggerRow
    RELEASED = enum.auto()
    ERRORED = enum.auto()
    FINALIZED = enum.auto()  # it is gone
    PAUSED = enum.auto()  # by its own failures
    # A MisfireRow
    SKIPPED = enum.auto()
    MISFIRED = enum.auto()
    # A FiringRow
    FIRED = enum.auto()
    CONTINUES = enum.auto()  # an attempt has ended, and the firing has not
    RECOVERED = enum.auto()
    RESENT = enum.auto()
    # A RecordRow
    FINISHED = enum.auto()
    ENDED_SILENTLY = enum.auto()  # follows FINISHED if only the store knows of the success or failure
    CANVAS_ENDED = enum.auto()  # follows FINISHED, with the result whether or not history keeps it
    # A RunRow
    RUN_FINISHED = enum.auto()
    RUN_LATE = enum.auto()
    # A BatchRow
    BATCH_FINISHED = enum.auto()
    # A NoticeRow
    NOTICE = enum.auto()
    PUT_BACK = enum.auto()
    # A run's id
    REVIEW_ASKED = enum.auto()
    # A node's name
    NODE_DIED = enum.auto()
    # None
    DUE = enum.auto()  # it leaves work that a scheduler should see to at once


class Event(NamedTuple):
    kind: EventKind
    row: Any
