"""The rows of the tables that hold work, as plain objects.

Instants and durations are microseconds. Users' values (`message`, `payload`, `result`) are JSON text that
the store carries without knowing what its types mean.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from beatstore.model.choices import Misfire, On, Outcome, Overlap, OverlapScope, State
from beatstore.model.keys import DEFAULT_GROUP, Key, new_id
from beatstore.model.states import (
    BlockedBy,
    Cancel,
    Canvas,
    EntryKind,
    FiringState,
    Holds,
    MisfireReason,
    ParentKind,
    Paused,
    Stage,
)

NO_ARGUMENTS = '{"args":[],"kwargs":{},"options":{}}'
DEFAULT_PRIORITY = 5
NO_PAYLOAD = "{}"
#: The `live_schedule` of a parked trigger that stands for a refused declaration.
UNUSABLE = "never"
#: It finds a row while `pause_all` is in force.
ALL_PAUSED = "SELECT 1 FROM {meta} m WHERE m.id = 'paused_at'"


class Row:
    """One row of `TABLE`. `COMPUTED` names trailing fields that are read with it and never written."""

    __slots__ = ()
    TABLE: ClassVar[str]
    COMPUTED: ClassVar[dict[str, str]] = {}
    id: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    def weight(self) -> int:
        """Roughly how many characters the row holds, to keep bulk statements to a safe size."""
        return 200


@dataclass(slots=True, eq=False, repr=False)
class TriggerRow(Row):
    """A trigger: its key, its definition from `message` on, its parent, and from `stage` on what has become of it."""

    TABLE: ClassVar[str] = "triggers"
    COMPUTED: ClassVar[dict[str, str]] = {"group_paused": "(SELECT 1 FROM {paused_groups} g WHERE g.grp = t.grp)"}

    id: str
    name: str
    task: str
    grp: str = DEFAULT_GROUP
    message: str = NO_ARGUMENTS
    description: str = ""
    schedule: str | None = None
    live_schedule: str | None = None  # describes a schedule that only its beat_schedule entry can follow
    start_at: int | None = None
    end_at: int | None = None
    delay: int = 0
    calendar: str | None = None
    own_calendar: str | None = None
    jitter: int = 0
    deadline: int | None = None  # a slot later than this is dropped whatever the misfire policy
    priority: int = DEFAULT_PRIORITY
    overlap: Overlap = Overlap.ALLOW_ALL
    misfire: Misfire = Misfire.FIRE_ONCE
    exclusive_name: str | None = None
    recover: bool = False
    payload: str = NO_PAYLOAD
    keep_payload: bool = False
    pass_result: bool = False
    released_on: int = On.SUCCESS.value
    canvas: Canvas | None = None  # it runs steps, and no task of its own
    overlap_scope: OverlapScope | None = None  # None is the firing
    finish_within: int | None = None
    on_late: str | None = None  # JSON: the columns of a job
    on_failure: str | None = None
    pause_after_failures: int | None = None
    limits: str | None = None  # JSON: a list of `Use`
    wait_for: str | None = None
    timeout: int | None = None
    parent_kind: ParentKind | None = None
    parent_id: str | None = None
    parent_grp: str | None = None
    parent_name: str | None = None
    parent_list: str | None = None  # JSON: those four of each parent of a join
    is_job: bool = False
    is_step: bool | None = None  # of a canvas, so it never waits for a parent that has gone wrong
    tracked: bool = True
    app: str | None = None  # that declares it
    sender: str | None = None  # the app whose client stored it
    entry: EntryKind = EntryKind.NONE
    batch_id: str | None = None
    batch_index: int | None = None

    stage: Stage = Stage.NEW
    paused: Paused = Paused.NO
    paused_at: int | None = None
    pause_reason: str | None = None
    failed_runs: int | None = None  # in a row
    blocked: BlockedBy | None = None
    origin: int | None = None  # the instant that its schedule, or its wait for an event, counts from
    slot_at: int | None = None  # its next slot
    last_slot_at: int | None = None  # None until it has fired
    excused_until: int | None = None  # slots up to here are known to be behind, and are not late again
    extra_slots: str | None = None  # JSON list of slots that run beside the schedule
    turn_for: str | None = None  # the id of the exclusive name that it is in line for
    turn_at: int | None = None  # its place in that line
    limits_at: int | None = None  # when its limits were changed
    heard: bool | None = None  # its event has been emitted, and that payload is in its own
    is_parent: bool = False
    is_joined: bool | None = None  # it is a parent of a join
    unmet: int | None = None  # how many parents of this join have not ended
    released_by: str | None = None
    retry_of: str | None = None
    stands_for: str | None = None  # of a retry: the name under which the step that it replaces was recorded
    stands_at: int | None = None  # and its slot
    turn_with: str | None = None  # and the trigger whose overlap policy it keeps to
    has_retries: bool | None = None  # False only if no retry keeps to this one's
    root_id: str | None = None
    run_id: str | None = None  # of a recurring one: the run that released it, whose values it holds
    next_run_id: str | None = None  # the run of a slot that is blocked, and may be late before it fires
    inherited: str | None = None  # JSON: what its task will see of its parent
    reason: str | None = None
    edits: str | None = None  # JSON: by field, what was declared and what an operator has put in its place
    created_at: int = 0
    state: State = State.NORMAL  # derived, for listings
    due_at: int | None = None  # derived: when a poll should look at it

    group_paused: int | None = None

    @property
    def key(self) -> Key:
        return Key(self.name, self.grp)

    @property
    def recurring(self) -> bool:
        return self.schedule is not None or self.live_schedule is not None

    @property
    def is_paused(self) -> bool:
        return self.paused > Paused.NO

    @property
    def lacks_event(self) -> bool:
        return self.wait_for is not None and not self.heard

    @property
    def watches_runs(self) -> bool:
        """Whether it needs to know how each of its runs ends."""
        whole = self.overlap_scope == OverlapScope.RUN
        return bool(whole or self.finish_within or self.on_failure or self.pause_after_failures)

    @property
    def run(self) -> str | None:
        """The id of its run, if that is known before it fires."""
        first = self.is_job and self.parent_kind in (None, ParentKind.TURN)
        return None if self.recurring else self.run_id or (self.id if first else None)

    @property
    def serial(self) -> bool:
        """Whether an unfinished firing can hold back or drop its next slot."""
        return self.overlap != Overlap.ALLOW_ALL or self.exclusive_name is not None

    def weight(self) -> int:
        return 600 + len(self.message) + len(self.payload) + len(self.inherited or "")


@dataclass(slots=True, eq=False, repr=False)
class FiringRow(Row):
    """One occurrence of a trigger, or a plain run of a linked task, until it has an outcome."""

    TABLE: ClassVar[str] = "firings"
    COMPUTED: ClassVar[dict[str, str]] = {
        "linked": "(SELECT 1 FROM {links} l WHERE l.parent = t.task LIMIT 1)",
        "all_paused": f"({ALL_PAUSED})",
    }

    id: str
    task: str
    scheduled_at: int
    trigger_id: str | None = None  # None for a plain run
    grp: str | None = None
    name: str | None = None
    message: str | None = None  # None if the arguments cannot be stored
    next_message: str | None = None  # what a retry asked to be sent instead
    payload: str = NO_PAYLOAD
    inherited: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    run_id: str | None = None
    batch_id: str | None = None
    batch_index: int | None = None
    retry_of: str | None = None
    is_step: bool | None = None
    canvas: Canvas | None = None  # its steps are the members of the batch that has its id
    exclusive_name: str | None = None
    exclusive_id: str | None = None  # of the row that it holds for that name
    limits: str | None = None
    limits_at: int | None = None  # when they were stated, until their rows have been told
    turn: int | None = None  # its priority, negated so that a line is in the order of one index
    recover: bool = False
    backfill: bool | None = None
    keep_result: bool = False
    alone: bool = False  # a hint: nothing was waiting for it when it fired, so `childless` may settle it
    tracked: bool = True
    app: str | None = None  # that declares it
    sender: str | None = None  # the app whose client stored it
    entry: EntryKind = EntryKind.NONE

    state: FiringState = FiringState.PENDING
    attempt: int = 1
    retries: int = 0  # Celery's own count, which tells a plain run's retry from a copy of its message
    recoveries: int = 0
    refusals: int = 0
    resends: int = 0
    sends: int = 0  # fences reports about a message against later messages of the same attempt
    leases: int | None = None  # how often a node has taken it for sending
    send_at: int | None = None  # when any node may send it
    sent_at: int | None = None  # while it is pending: when a node took it for sending, and so may have sent it
    copy_of: int | None = None  # when its first message was sent, once that is unaccounted for and others follow it
    overdue_at: int | None = None  # while it is sent: from when its message may be taken for lost
    expires_at: int | None = None
    queue: str | None = None
    queue_priority: int = 0
    token: str | None = None
    node: str | None = None
    started_at: int | None = None
    claimed_at: int | None = None
    next_step: int | None = None  # of its canvas, the position of the first that it has yet to start
    progress: str | None = None  # JSON: what its task has said of that
    on_death: str | None = None  # JSON: the columns of a job to store if this attempt's death ends it
    reuses_id: bool | None = None  # of a plain run: an earlier one has made the children of that id
    holds: Holds | None = None
    line: str | None = None  # while it is blocked
    cancel: Cancel = Cancel.NO
    reason: str | None = None

    linked: int | None = None
    all_paused: int | None = None

    @property
    def key(self) -> Key | None:
        return None if self.name is None or self.grp is None else Key(self.name, self.grp)

    @property
    def of_a_schedule(self) -> bool:
        """Whether it is a slot of a recurring trigger, other than an untracked entry's, which is all Celery's."""
        is_ours = self.tracked or self.entry in (EntryKind.NONE, EntryKind.ROW)
        return self.trigger_id is not None and not self.keep_result and bool(is_ours)

    @property
    def run(self) -> str:
        return self.run_id or self.id

    @property
    def first_sent_at(self) -> int | None:
        """When the first message of this attempt that is still unaccounted for was sent."""
        return self.copy_of or self.sent_at

    @property
    def queued(self) -> bool:
        return self.state in (FiringState.PENDING, FiringState.BLOCKED, FiringState.SENT)

    def weight(self) -> int:
        return 500 + sum(len(text or "") for text in (self.message, self.payload, self.inherited, self.on_death))


@dataclass(slots=True, eq=False, repr=False)
class RecordRow(Row):
    """The outcome of a firing, or of a continuation that never ran."""

    TABLE: ClassVar[str] = "history"
    COMPUTED: ClassVar[dict[str, str]] = {"seq": "t.seq", "of_a_schedule": "0", "context": "NULL", "join_id": "NULL"}

    id: str
    task: str
    outcome: Outcome
    finished_at: int
    trigger_id: str | None = None
    grp: str | None = None
    name: str | None = None
    reason: str | None = None
    scheduled_at: int | None = None
    started_at: int | None = None
    attempts: int = 0
    parent_id: str | None = None
    root_id: str | None = None
    run_id: str | None = None
    batch_id: str | None = None
    batch_index: int | None = None
    message: str | None = None
    payload: str = NO_PAYLOAD
    result: str | None = None
    payload_error: str | None = None
    result_error: str | None = None
    sender: str | None = None
    definition: str | None = None  # JSON: the trigger fields that a retry needs to build it again
    is_step: bool | None = None
    canvas: Canvas | None = None
    run_at: int | None = None  # its slot, if it is a run all by itself
    cause_id: str | None = None  # the step above it or inside it whose ending led to this one
    failure: str | None = None  # JSON: the traceback, and the exception as Celery's backends keep one
    retry_of: str | None = None
    retried_as: str | None = None  # what counts in its place: a new job, or itself once more
    was_resent: bool | None = None  # of a plain run: it has had another message or delivery than its caller's first
    token: str | None = None  # of a plain run whose caller chose its id: it tells a report from that of another run

    seq: int = 0
    # Only the transaction that makes it knows the rest.
    of_a_schedule: bool = False
    context: str | None = None  # JSON: the headers that its worker had, for the children of its links
    join_id: str | None = None  # it stands for all the parents of this join

    @property
    def key(self) -> Key | None:
        return None if self.name is None or self.grp is None else Key(self.name, self.grp)

    @property
    def is_batch(self) -> bool:
        """Whether it stands for a finished batch. Such a record is made for the batch's children, and never stored."""
        return self.id == self.batch_id

    @property
    def run(self) -> str:
        """The id of its run, which is its own if it is the first step."""
        return self.run_id or self.id

    @property
    def root_of_children(self) -> str | None:
        """The `root_id` that its children get. It is for Flower, which knows only tasks."""
        return self.root_id or (self.id if self.is_task else None)

    @property
    def is_task(self) -> bool:
        """False for a batch, a join or a canvas. True for a task that was replaced by a canvas."""
        return bool(self.task) and not (self.canvas and not self.attempts)

    @property
    def id_is_known(self) -> bool:
        """Nobody has the id of a canvas inside another."""
        return self.is_task or not self.is_step

    @property
    def cause(self) -> str:
        return self.cause_id or self.id

    def weight(self) -> int:
        return 400 + sum(len(text or "") for text in (self.message, self.payload, self.result, self.definition))


@dataclass(slots=True, eq=False, repr=False)
class MisfireRow(Row):
    """A stretch of slots that did not fire."""

    TABLE: ClassVar[str] = "misfires"
    COMPUTED: ClassVar[dict[str, str]] = {"seq": "t.seq"}

    grp: str
    name: str
    task: str
    reason: MisfireReason
    scheduled_at: int
    last_slot_at: int
    slots: int
    recorded_at: int
    id: str = field(default_factory=new_id)
    held_by: str | None = None  # the unfinished step that they gave way to
    ran_late: int | None = None  # how many of them fired all the same
    backfilled: int | None = None

    seq: int = 0

    @property
    def key(self) -> Key:
        return Key(self.name, self.grp)


@dataclass(slots=True, eq=False, repr=False)
class BatchRow(Row):
    """The count of a batch's members, which are triggers."""

    TABLE: ClassVar[str] = "batches"

    id: str
    name: str | None
    total: int
    stored_at: int
    succeeded: int = 0
    failed: int = 0
    finished_at: int | None = None
    run_id: str | None = None
    canvas: Canvas | None = None  # its members are the steps of the job or firing that has its id
    depth: int | None = None  # how many canvases its members are inside
    has_parked: bool | None = None  # so its pending members may not keep its run open

    @property
    def run(self) -> str:
        return self.run_id or self.id

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed

    @property
    def outcome(self) -> Outcome | None:
        return None if self.pending else Outcome.FAILED if self.failed else Outcome.SUCCEEDED


@dataclass(slots=True, eq=False, repr=False)
class JoinRow(Row):
    """One parent of a join. It outlasts the wait, since the join's task reads its parents from here."""

    TABLE: ClassVar[str] = "joins"

    child_id: str
    place: int
    parent_id: str
    stored_at: int
    id: str = field(default_factory=new_id)
    outcome: Outcome | None = None
    record_id: str | None = None
    run_id: str | None = None  # the parent's
    about: str | None = None  # JSON: what a child would inherit from it

    def weight(self) -> int:
        return 300 + len(self.about or "")


@dataclass(slots=True, eq=False, repr=False)
class RunRow(Row):
    """A run of more than one step, or one that its trigger watches. It has the id of its first step."""

    TABLE: ClassVar[str] = "runs"

    id: str
    scheduled_at: int
    task: str | None = None  # of its first step, unless that is a batch
    trigger_id: str | None = None
    grp: str | None = None
    name: str | None = None
    open_for: str | None = None  # its trigger's id, while it has not ended
    outcome: Outcome | None = None
    finished_at: int | None = None
    endings: int = 0
    late_at: int | None = None  # until it has ended or is late
    late: bool = False
    backfill: bool | None = None
    on_late: str | None = None
    on_failure: str | None = None

    @property
    def key(self) -> Key | None:
        return None if self.name is None or self.grp is None else Key(self.name, self.grp)

    @property
    def run(self) -> str:
        return self.id

    def weight(self) -> int:
        return 300 + len(self.on_late or "") + len(self.on_failure or "")


@dataclass(slots=True, eq=False, repr=False)
class LinkRow(Row):
    """After every run of the task `parent`, run the task `child`."""

    TABLE: ClassVar[str] = "links"
    COMPUTED: ClassVar[dict[str, str]] = {
        "group_paused": f"(SELECT 1 FROM {{paused_groups}} g WHERE g.grp = '{DEFAULT_GROUP}')"
    }

    id: str
    parent: str
    child: str
    released_on: int
    message: str = NO_ARGUMENTS
    trigger_grp: str | None = None
    trigger_name: str | None = None
    pass_result: bool = False
    delay: int = 0
    exclusive_name: str | None = None
    limits: str | None = None
    broadcast: bool = False  # its child runs on every worker, untracked
    app: str | None = None  # None: added at run time
    module: str | None = None
    stored_at: int = 0

    group_paused: int | None = None

    @property
    def only_after(self) -> Key | None:
        """The one trigger whose firings it follows, if it does not follow every run of its parent."""
        return None if self.trigger_name is None else Key(self.trigger_name, str(self.trigger_grp))
