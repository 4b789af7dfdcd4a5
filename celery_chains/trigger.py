"""A trigger as users write it."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Annotated, Any

from celery import Task
from celery.canvas import Signature
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from beatstore import schedules
from beatstore.errors import InvalidSchedule, InvalidTrigger
from beatstore.model import DEFAULT_GROUP, MAX_GROUP, Key, Misfire, On, Overlap
from beatstore.text import storable
from celery_chains.handles import Batch, Job
from celery_chains.messages import Call, checked_name


def as_instant(value: Any, field: str) -> datetime:
    try:
        return schedules.aware(datetime.fromisoformat(value.strip()) if isinstance(value, str) else value, field)
    except InvalidSchedule as error:
        raise InvalidTrigger(str(error)) from None
    except ValueError:
        raise InvalidTrigger(f"{field}: {value!r:.60} is not a time such as 2030-01-31T09:00:00Z.") from None


def as_duration(value: Any, field: str) -> timedelta:
    try:
        return schedules.duration(value, field)
    except InvalidSchedule as error:
        raise InvalidTrigger(str(error)) from None


def as_condition(value: Any) -> On:
    if not isinstance(value, On | str):
        raise InvalidTrigger(f"on: {value!r:.60} is not a condition. Use On.SUCCESS, On.FAILURE | On.VETO and so on.")
    if not (on := On(value)):
        raise InvalidTrigger("on names no outcome, so nothing would ever release the continuation.")
    return on


def as_key(value: Any) -> Key:
    if isinstance(value, Key):
        return Key(checked_name(value.name, "A trigger's name"), checked_name(value.group, "A group", MAX_GROUP))
    if isinstance(value, Task | Signature):
        raise InvalidTrigger(
            "A task cannot stand for a trigger. Give the trigger's name, a Key, a Job or a Batch; "
            "to follow every run of a task, use @continues_after or add_link."
        )
    return Key(checked_name(value, "A trigger's name"))


def _optional(convert: Any) -> BeforeValidator:
    def validate(value: Any, info: ValidationInfo) -> Any:
        return None if value is None else convert(value, info.field_name)

    return BeforeValidator(validate)


def _task(value: Any) -> Any:
    if isinstance(value, Signature) or not hasattr(type(value), "_get_current_object"):  # leave a lazy task lazy
        Call.of(value, {})
    return value


def _parent(value: Any, field: str) -> Key | Job | Batch:
    return value if isinstance(value, Job | Batch) else as_key(value)


def _calendar(value: Any, field: str) -> schedules.Calendar | str:
    return value if isinstance(value, schedules.Calendar) else checked_name(value, "A calendar's name")


def _exclusive(value: Any) -> bool | str:
    return value if isinstance(value, bool) else checked_name(value, "exclusive")


class Trigger(BaseModel):
    """A stored intention to run one Celery task: once, on a schedule, or after a parent."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    name: Annotated[str, BeforeValidator(lambda value: checked_name(value, "A trigger's name"))]
    task: Annotated[Any, BeforeValidator(_task)]
    group: Annotated[str, BeforeValidator(lambda value: checked_name(value, "A group", MAX_GROUP))] = DEFAULT_GROUP
    schedule: Any = None
    start_at: Annotated[datetime | None, _optional(as_instant)] = None
    end_at: Annotated[datetime | None, _optional(as_instant)] = None
    #: Puts off the first firing, counting from when the trigger is stored, started or released.
    delay: Annotated[timedelta | float | None, _optional(as_duration)] = None
    calendar: Annotated[schedules.Calendar | str | None, _optional(_calendar)] = None
    jitter: Annotated[timedelta | float | None, _optional(as_duration)] = None
    fire_priority: int = Field(default=5, ge=-(2**31), lt=2**31)
    overlap: Annotated[Overlap | str, BeforeValidator(lambda value: Overlap(value))] = Overlap.ALLOW_ALL
    misfire: Annotated[Misfire | str, BeforeValidator(lambda value: Misfire(value))] = Misfire.FIRE_ONCE
    exclusive: Annotated[bool | str, BeforeValidator(_exclusive)] = False
    recover: bool = False
    after: Annotated[Any, _optional(_parent)] = None
    on: Annotated[On | str, BeforeValidator(as_condition)] = On.SUCCESS
    pass_result: bool = False
    payload: dict[str, Any] = Field(default_factory=dict)
    keep_payload: bool = False
    description: Annotated[str, BeforeValidator(lambda v: storable(v) if isinstance(v, str) else v)] = Field(
        default="", max_length=10_000
    )

    def __init__(self, name: Any = None, task: Any = None, **fields: Any) -> None:
        label = f"Trigger {name:.80}" if isinstance(name, str) else "Trigger"
        try:
            super().__init__(name=name, task=task, **fields)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "extra_forbidden":
                problem = f"there is no field {first['loc'][0]!r}. The fields are: {', '.join(Trigger.model_fields)}."
            else:
                problem = str(first.get("ctx", {}).get("error") or f"{first['loc'][0]}: {first['msg']}.")
            raise InvalidTrigger(f"{storable(label)}: {problem}") from None
        if self.start_at and self.end_at and self.end_at < self.start_at:
            raise InvalidTrigger(f"{label}: end_at is before start_at.")

    @property
    def key(self) -> Key:
        return Key(self.name, self.group)
