"""The enums that only the store uses. Their values are in the tables, so they never change."""

import enum


class Stage(enum.StrEnum):
    """Where a trigger is in its life. Only a `Transition` changes it."""

    NEW = "new"  # built, and not stored yet
    ACTIVE = "active"  # listings show it as normal, paused or blocked
    AWAITING = "awaiting"
    HELD = "held"
    EXPECTING = "expecting"  # its event, and nothing else. Listings show it as awaiting
    ERROR = "error"
    COMPLETE = "complete"


class FiringState(enum.StrEnum):
    """Where a firing is on its way to an outcome. Only a `Transition` changes it."""

    PENDING = "pending"  # in the outbox
    BLOCKED = "blocked"  # in line for a limit
    SENT = "sent"  # with the broker
    RUNNING = "running"
    WAITING = "waiting"  # for the steps of its canvas
    DELEGATED = "delegated"  # its task passed its id on to a message that Celery looks after, and the store does not


class Paused(enum.IntEnum):
    """Whether a trigger is paused, and why."""

    RESUMED = -1  # by its key, although its group is still paused
    NO = 0
    BY_GROUP = 1
    BY_KEY = 2
    BY_FAILURES = 3


class BlockedBy(enum.StrEnum):
    """What a due trigger is waiting for."""

    OWN_FIRING = "overlap"
    EXCLUSIVE = "exclusive"
    TURN = "turn"  # a retry, behind the unfinished firings of the trigger whose run it mends


class ParentKind(enum.StrEnum):
    """How a continuation names its parent."""

    KEY = "key"
    JOB = "job"
    BATCH = "batch"
    JOIN = "join"  # several of the three above
    START = "start"  # the start of the canvas that it is a step of
    TURN = "turn"  # any end of the debounced job before it, from which it inherits nothing


class Canvas(enum.StrEnum):
    """How the steps of a canvas run. A chord is a chain that begins with a group."""

    CHAIN = "chain"
    GROUP = "group"


class EntryKind(enum.IntEnum):
    """Whether a trigger stands for an entry of a Celery scheduler."""

    NONE = 0
    STORED = 1
    LIVE = 2  # its arguments cannot be stored, so only a scheduler that has the entry can send it
    ROW = 3  # of django-celery-beat, to which its runs are written back


class Backfill(enum.IntEnum):
    """Whether an extra slot is a backfill's."""

    NO = 0
    AGAIN = 1  # the slot has had a firing
    FIRST = 2


class Holds(enum.IntEnum):
    """What a firing has of its limits."""

    PLACES = 1
    PLACES_WITH_RATE = 2  # so its worker must still ask when it may start


class Cancel(enum.IntEnum):
    """What has been asked of a running firing."""

    NO = 0
    STOP = 1
    TERMINATE = 2


class MisfireReason(enum.StrEnum):
    """Why slots did not fire on time."""

    MISSED = "missed"
    OVERLAP = "overlap"


class NodeKind(enum.StrEnum):
    SCHEDULER = "scheduler"
    WORKER = "worker"
