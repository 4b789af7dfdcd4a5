"""What operators send: filters, cursors and bodies. Every refusal names its field."""

import base64
import contextlib
import json
import re
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from beatstore import schedules
from beatstore.model import DEFAULT_GROUP, MAX_GROUP, Key, Outcome, State
from beatstore.model.errors import ChainsError, InvalidSchedule, InvalidTrigger
from beatstore.model.states import MisfireReason
from beatstore.queries.failures import outcomes_of
from celery_chains.client.handles import payload_text
from celery_chains.client.trigger import Trigger
from celery_chains.core.checks import as_instant, check_options, checked_name

MOST_PER_PAGE = 1000
_INTERVAL = re.compile(
    r"(?:every\s+)?(\d{1,12}(?:\.\d+)?)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|)", re.I
)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class BadField(ChainsError, ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem if problem.startswith(f"{field}:") else f"{field}: {problem}")
        self.field = field


class Changed(ChainsError):
    """What an edit was based on is no longer what is stored."""


def read_schedule(given: Any) -> schedules.Schedule:
    """From a cron expression, a recurrence rule, "every 5 minutes", seconds, or the object that listings show."""
    if isinstance(given, dict):
        return schedules.from_json(json.dumps(given))
    if not isinstance(given, str):
        return schedules.Every(schedules.duration(given, "schedule"))
    if found := _INTERVAL.fullmatch(given.strip()):
        return schedules.Every(float(found[1]) * _SECONDS[found[2][:1].lower()])
    if given.lstrip().startswith("{"):
        return schedules.from_json(given)
    return schedules.RRule(given) if "FREQ=" in given.upper() else schedules.Cron(given)


def _calendar(given: Any) -> schedules.Calendar | str:
    if not isinstance(given, dict):
        return checked_name(given, "A calendar's name")
    try:
        return schedules.Calendar(**given)
    except TypeError as error:
        raise InvalidSchedule(str(error)) from None


def _unmasked(value: Any) -> Any:
    if re.search(r"://[^\s:/]{0,256}:\*\*\*@", json.dumps(value)):
        raise ValueError("it holds a URL whose password is masked. Send the real one, or leave the field out.")
    return value


def _instant(given: Any) -> datetime:
    moment = None
    with contextlib.suppress(ValueError, AttributeError):
        moment = datetime.fromisoformat(given.strip())
    if moment and moment.tzinfo is None:
        raise ValueError(f"{given!r:.60} has no zone. Write it as the listings do, or as in 2030-01-31T09:00Z.")
    return as_instant(given, "the value")


def _optional(read: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else read(value))


def _checked_by(check: Callable[[Any], object]) -> AfterValidator:
    """Keep the value as it was given, unless `check` raises."""

    def checked(value: Any) -> Any:
        check(value)
        return value

    return AfterValidator(checked)


Name = Annotated[str, BeforeValidator(lambda value: checked_name(value, "It"))]
Group = Annotated[str, BeforeValidator(lambda value: checked_name(value, "It", MAX_GROUP))]
Instant = Annotated[datetime, BeforeValidator(_instant)]
#: One whose precision matters.
InstantAsText = Annotated[str, _checked_by(_instant)]
Zone = Annotated[str, AfterValidator(lambda name: schedules.zone(name).key)]
Mapping = Annotated[dict[str, Any], AfterValidator(_unmasked)]
Payload = Annotated[Mapping, _checked_by(payload_text)]
#: A task's name, or a signature or canvas as Celery writes one in JSON.
Task = Annotated[
    Any, BeforeValidator(lambda value: _unmasked(value) if isinstance(value, dict) else checked_name(value, "It"))
]


class Request(BaseModel):
    @classmethod
    def field_names(cls) -> Collection[str]:
        return cls.model_fields

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        if unknown := [name for name in given if name not in cls.field_names()]:
            known = ", ".join(cls.field_names()) or "none"
            raise BadField(unknown[0][:100], f"there is no such field. The fields are: {known}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            problem = str(first.get("ctx", {}).get("error") or f"{first['msg']}.").removeprefix("the value: ")
            raise BadField(str(first["loc"][0] if first["loc"] else "body")[:100], problem) from None


class Address(Request):
    name: Name
    group: Group = DEFAULT_GROUP

    @property
    def key(self) -> Key:
        return Key(self.name, self.group)


class Id(Request):
    id: Name


class OfGroup(Request):
    group: Group


def cursor_at(*position: str | int) -> str:
    return base64.urlsafe_b64encode(json.dumps(position).encode()).decode().rstrip("=")


class Paged(Request):
    limit: int = Field(default=100, ge=1, le=MOST_PER_PAGE)
    cursor: str | None = Field(default=None, max_length=8000)

    def position(self, *kinds: type) -> list[Any]:
        """What the cursor holds, or a None for each part if there is no cursor."""
        if self.cursor is None:
            return [None] * len(kinds)
        try:
            parts = json.loads(base64.urlsafe_b64decode(self.cursor + "=="))
            sound = (checked_name(part, "It") if isinstance(part, str) else 0 <= part < 2**62 for part in parts)
            if tuple(map(type, parts)) == kinds and all(sound):
                return list(parts)
        except (ValueError, TypeError, RecursionError):
            pass
        raise BadField("cursor", "it is not one that this listing gave. Pass the value of `next` unchanged.")


class TriggerFilter(Paged):
    state: Annotated[State | None, _optional(State)] = None
    group: Group | None = None
    task: Name | None = None
    search: Name | None = None


class _ByTrigger(Paged):
    trigger: Name | None = None
    group: Group | None = None


class HistoryFilter(_ByTrigger):
    task: Name | None = None
    outcome: Annotated[Outcome | None, _optional(Outcome)] = None
    batch: Name | None = None
    run: Name | None = None
    since: Instant | None = None
    until: Instant | None = None


class AuditFilter(Paged):
    who: Name | None = None


class RetryAll(Request):
    outcome: Annotated[Outcome, _optional(Outcome), _checked_by(outcomes_of)] = Outcome.FAILED
    task: Name | None = None
    trigger: Name | None = None
    group: Group | None = None
    since: Instant | None = None
    until: Instant | None = None
    dry_run: bool = False


class Pause(Request):
    reason: Name | None = None


class RunFilter(_ByTrigger):
    outcome: Annotated[Outcome | None, _optional(Outcome)] = None
    since: Instant | None = None
    until: Instant | None = None


class MisfireFilter(_ByTrigger):
    reason: MisfireReason | None = None


class BatchFilter(Paged):
    active: bool | None = None


class RunningFilter(Paged):
    include_queued: bool = False


class Upcoming(Request):
    count: int = Field(default=5, ge=1, le=MOST_PER_PAGE)


class Backfill(Request):
    start: InstantAsText
    end: InstantAsText
    again: bool = False
    dry_run: bool = False


class Preview(Upcoming):
    schedule: Annotated[Any, _optional(read_schedule)]
    tz: Zone | None = None


class Cancellation(Request):
    terminate: bool = False


class Emission(Request):
    payload: Payload = Field(default_factory=dict)


class ParentBody(BaseModel, extra="forbid"):
    after: Name
    after_group: Group | None = None
    after_kind: Literal["trigger", "job", "batch"] | None = None


class TriggerBody(Request):
    """Some fields of a `Trigger`, as JSON. Those listed here are spelled differently; `Trigger` checks the rest."""

    model_config = ConfigDict(extra="allow")

    name: Name | None = None
    group: Group | None = None
    task: Task = ""
    on_late: Task | None = None
    on_failure: Task | None = None
    args: Annotated[list[Any], AfterValidator(_unmasked)] = Field(default_factory=list)
    kwargs: Mapping = Field(default_factory=dict)
    options: Annotated[Mapping, _checked_by(check_options)] = Field(default_factory=dict)
    schedule: Annotated[Any, _optional(read_schedule)] = None
    tz: Zone | None = None
    version: str | None = None
    calendar: Annotated[Any, _optional(_calendar)] = None
    start_at: Instant | None = None
    end_at: Instant | None = None
    exclusive: bool | Name = Field(default=False, union_mode="left_to_right")  # so "false" and 0 are no names
    after: Annotated[Name | list[Name | ParentBody] | None, Field(union_mode="left_to_right")] = None
    after_group: Group | None = None
    after_kind: Literal["trigger", "job", "batch", "join"] | None = None
    payload: Payload = Field(default_factory=dict)

    @classmethod
    def field_names(cls) -> Collection[str]:
        return cls.model_fields | Trigger.model_fields

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        body = super().of(given)
        try:
            Trigger("any", "any", **body.model_extra or {})
        except InvalidTrigger as error:
            raise BadField(error.field or "end_at", str(error.problem)) from None
        return body

    def given(self) -> dict[str, Any]:
        """Only the fields that were sent, so the defaults here are never stored."""
        return {name: value for name, value in self if name in self.model_fields_set}
