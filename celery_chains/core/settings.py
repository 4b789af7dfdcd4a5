"""The `chains_*` settings of an app."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from beatstore.model.errors import InvalidSettings
from beatstore.model.text import masked


def _url(value: Any) -> Any:
    if hasattr(value, "render_as_string"):  # a SQLAlchemy URL, whose str() hides the password
        return value.render_as_string(hide_password=False)
    return (value.strip() if isinstance(value, str) else value) or None


def _seconds(value: Any) -> Any:
    """An environment variable gives a number as text."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _none(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


def _paths(value: Any) -> Any:
    if isinstance(value, str):
        return [path.strip() for path in value.split(os.pathsep) if path.strip()]
    return [value] if isinstance(value, os.PathLike) else value or ()


_Duration = Annotated[timedelta, Field(gt=timedelta(0), le=timedelta(days=36_500)), BeforeValidator(_seconds)]


class Settings(BaseModel, frozen=True):
    """Each field is the setting of that name, after `chains_`. docs/reference.md says what they mean."""

    store_url: Annotated[str | None, BeforeValidator(_url)] = Field(default=None, repr=False)
    table_prefix: str = "chains_"
    poll_interval: _Duration = timedelta(seconds=0.1)
    misfire_threshold: _Duration = timedelta(seconds=60)
    lost_after: _Duration = timedelta(seconds=45)
    resend_after: _Duration = timedelta(seconds=60)
    keep_history: Annotated[_Duration | None, BeforeValidator(_none)] = timedelta(days=30)
    schedule_files: Annotated[tuple[Path, ...], BeforeValidator(_paths)] = ()

    @property
    def try_again_after(self) -> timedelta:
        """How long a firing waits that cannot be sent or run just now."""
        return self.resend_after / 4

    @property
    def heartbeat(self) -> timedelta:
        return min(self.lost_after / 15, self.try_again_after)

    @classmethod
    def of(cls, app: Any) -> Settings:
        """Read the app's settings. An environment variable wins over one, as CELERY_BROKER_URL does."""
        given, missing = {}, object()
        for setting in cls.model_fields:
            name = f"chains_{setting}"
            spellings = (name, name.upper(), f"CELERY_{name.upper()}")  # the last two suit old-style settings
            found = [value for spelling in spellings if (value := app.conf.get(spelling, missing)) is not missing]
            if (value := os.environ.get(name.upper()) or next(iter(found), missing)) is not missing:
                given[setting] = value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = {str(each["loc"][0]): each["msg"] for each in reversed(error.errors())}
            words = [f"chains_{name} is {given[name]!r}. {problems[name]}." for name in given if name in problems]
            raise InvalidSettings(masked(" ".join(words))) from None
