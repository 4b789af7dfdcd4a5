"""The `chains_*` settings of an app."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from beatstore.errors import InvalidSettings
from beatstore.text import masked

if TYPE_CHECKING:
    from celery import Celery


def _seconds(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


Duration = Annotated[timedelta, Field(gt=timedelta(0), le=timedelta(days=36_500)), BeforeValidator(_seconds)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    store_url: str | None = Field(default=None, repr=False)
    table_prefix: str = "chains_"
    poll_interval: Duration = timedelta(seconds=0.1)
    misfire_threshold: Duration = timedelta(seconds=60)
    lost_after: Duration = timedelta(seconds=45)
    resend_after: Duration = timedelta(seconds=60)
    keep_history: Duration | None = timedelta(days=30)
    schedule_files: tuple[Path, ...] = ()

    @field_validator("store_url", mode="before")
    @classmethod
    def _url(cls, value: Any) -> Any:
        if hasattr(value, "render_as_string"):  # a SQLAlchemy URL, whose str() hides the password
            return value.render_as_string(hide_password=False)
        return (value.strip() if isinstance(value, str) else value) or None

    @field_validator("keep_history", mode="before")
    @classmethod
    def _none(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value.strip().lower() == "none" else value

    @field_validator("schedule_files", mode="before")
    @classmethod
    def _paths(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [path.strip() for path in value.split(os.pathsep) if path.strip()]
        return [value] if isinstance(value, os.PathLike) else value or ()

    @property
    def heartbeat(self) -> timedelta:
        return min(self.lost_after / 15, self.resend_after / 4)

    @classmethod
    def of(cls, app: Celery[Any]) -> Settings:
        """An environment variable wins over the app's setting, as CELERY_BROKER_URL does."""
        given: dict[str, Any] = {}
        missing: Any = object()
        for field in cls.model_fields:
            name = f"chains_{field}"
            spellings = (name, name.upper(), f"CELERY_{name.upper()}")  # the last two suit old-style settings
            found = [value for spelling in spellings if (value := app.conf.get(spelling, missing)) is not missing]
            if value := os.environ.get(name.upper()):
                given[field] = value
            elif found:
                given[field] = found[0]
        try:
            return cls(**given)
        except ValidationError as error:
            problems = (f"chains_{e['loc'][0]} is {e['input']!r}. {e['msg']}." for e in error.errors())
            raise InvalidSettings(masked(" ".join(problems))) from None
