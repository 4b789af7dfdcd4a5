"""The rows about the cluster: what its apps declare, its nodes and their chores, and what its operators did."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from beatstore.model.rows import Row
from beatstore.model.states import NodeKind


@dataclass(slots=True, eq=False, repr=False)
class DeclarationRow(Row):
    """A declared trigger. The row outlives the trigger, so that a one-off that has finished is not stored again."""

    TABLE: ClassVar[str] = "declarations"

    id: str  # a digest of the key
    grp: str
    name: str
    app: str | None  # None: loaded from a file at run time
    digest: str
    trigger_id: str
    source: str  # where it is declared, in words


@dataclass(slots=True, eq=False, repr=False)
class RowRunRow(Row):
    """A run of one of django-celery-beat's rows, until it has been written back there."""

    TABLE: ClassVar[str] = "row_runs"

    id: str  # that of its firing
    app: str
    name: str
    trigger_id: str
    ran_at: int


#: The condition on a row of `nodes` that it is live.
IS_LIVE = "seen_at + lost_after >= {now}"


@dataclass(slots=True, eq=False, repr=False)
class NodeRow(Row):
    """A scheduler or a worker, as of its last heartbeat."""

    TABLE: ClassVar[str] = "nodes"

    id: str
    kind: NodeKind
    name: str
    app: str
    lost_after: int
    started_at: int = 0
    seen_at: int = 0
    unbroken_since: int = 0  # the start of its unbroken run of heartbeats
    tasks: str = "[]"
    queues: str = "[]"
    has_scheduler: bool = False  # its app has had one while it has had nodes, so the app can send its own jobs
    delegated: str | None = None  # JSON: by id, the attempts of delegated firings whose steps it is running


@dataclass(slots=True, eq=False, repr=False)
class DeadNodeRow(Row):
    """A node that was declared dead in the last day."""

    TABLE: ClassVar[str] = "dead_nodes"

    id: str
    died_at: int
    name: str
    kind: NodeKind = NodeKind.WORKER
    app: str = ""
    seen_at: int | None = None
    queues: str = "[]"
    took: str = "[]"  # JSON: the id and task of each attempt that it had


@dataclass(slots=True, eq=False, repr=False)
class AuditRow(Row):
    """A change that somebody made from a page, the HTTP API or the command line."""

    TABLE: ClassVar[str] = "audit"

    id: str
    recorded_at: int
    who: str
    via: str
    action: str
    subject: str
    detail: str = ""
    changes: int = 0  # how many transactions of it changed something


@dataclass(slots=True, eq=False, repr=False)
class NoticeRow(Row):
    """A step whose state in the result backend may be missing or out of date."""

    TABLE: ClassVar[str] = "notices"

    id: str
    record_id: str
    stored_at: int
    due_at: int
    app: str | None = None
    sender: str | None = None
    own_state: bool | None = None  # its task raised Ignore, perhaps after it stored a state itself
    result: str | None = None  # of a success that is no job's
    result_missed: bool | None = None  # it is in `missed_results` instead, where only a worker may read it

    def weight(self) -> int:
        return 200 + len(self.result or "")


class Sighting(NamedTuple):
    """A worker that takes a queue's messages and does not report."""

    worker: str
    gone_at: int | None  # when a look first missed it

    def may_have_taken(self, sent_at: int) -> bool:
        return self.gone_at is None or self.gone_at >= sent_at
