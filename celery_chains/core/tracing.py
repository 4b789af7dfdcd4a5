"""Sentry and OpenTelemetry, in a process that has imported them."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from beatstore import schedules
from beatstore.db.database import Database
from beatstore.model import SECOND
from beatstore.model.choices import FAILURES
from beatstore.model.errors import ChainsError
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.model.text import digest

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


def _sentry_for_celery() -> Any:
    sdk = sys.modules.get("sentry_sdk")
    return sdk.get_client().get_integration("celery") if sdk and hasattr(sdk, "get_client") else None


@contextlib.contextmanager
def own_trace(run_id: str | None = None) -> Iterator[None]:
    """What is sent in the block joins no trace of the sender's, but that of this run's other steps."""
    trace_id = run_id and digest(run_id)[:32]
    with contextlib.ExitStack() as stack:
        if otel := sys.modules.get("opentelemetry.context"):
            stack.callback(otel.detach, otel.attach(_otel_context(trace_id) or otel.Context()))
        if _sentry_for_celery():
            scopes = sys.modules["sentry_sdk.scope"]
            stack.enter_context(scopes.use_isolation_scope(scopes.Scope(ty=scopes.ScopeType.ISOLATION)))
            stack.enter_context(scopes.use_scope(scopes.Scope(ty=scopes.ScopeType.CURRENT)))
            if trace_id:
                sys.modules["sentry_sdk"].continue_trace({"sentry-trace": f"{trace_id}-{trace_id[:16]}"})
        yield


def _otel_context(trace_id: str | None) -> Any:
    trace = sys.modules.get("opentelemetry.trace")
    if not (trace_id and trace and (sampler := getattr(trace.get_tracer_provider(), "sampler", None))):
        return None
    empty, number = sys.modules["opentelemetry.context"].Context(), int(trace_id, 16)
    flags = trace.TraceFlags(sampler.should_sample(empty, number, "run").decision.is_sampled())
    return trace.set_span_in_context(
        trace.NonRecordingSpan(trace.SpanContext(number, number >> 64, True, flags)), empty
    )


def monitors_crons() -> bool:
    return bool(getattr(_sentry_for_celery(), "monitor_beat_tasks", False))


def check_in(database: Database, row: FiringRow | RecordRow) -> None:
    """Open or close a firing's check-in. Its id is the firing's, so no resend or retry makes another."""
    name, status, duration = str(row.key), "in_progress", None
    if any(re.search(f"{each.removesuffix('$')}$", name) for each in _sentry_for_celery().exclude_beat_tasks or ()):
        return
    try:
        stored = database.read(lambda tx: tx.get(TriggerRow, str(row.trigger_id)))
        schedule = stored and stored.schedule and schedules.from_json(stored.schedule)
    except (ChainsError, ValueError):
        schedule = None
    config = _monitor_config(schedule)
    if isinstance(schedule, schedules.Every) and config is None:  # Sentry knows only whole minutes
        return
    if isinstance(row, RecordRow):
        status = "error" if row.outcome in FAILURES else "ok"
        duration = row.started_at and (row.finished_at - row.started_at) / SECOND
    sys.modules["sentry_sdk.crons"].capture_checkin(
        monitor_slug=name, check_in_id=row.id.replace("-", ""), status=status, duration=duration, monitor_config=config
    )


def _monitor_config(schedule: object) -> dict[str, Any] | None:
    """None for a schedule that Sentry has no words for. Its monitor has to be made there by hand."""
    if isinstance(schedule, schedules.Cron | schedules.Crontab) and len(schedule.expression.split()) in (1, 5):
        return {"schedule": {"type": "crontab", "value": schedule.expression}, "timezone": schedule.tz}
    if isinstance(schedule, schedules.Every):
        for unit, seconds in _UNITS:
            count, rest = divmod(schedule.interval.total_seconds(), seconds)
            if not rest:
                return {"schedule": {"type": "interval", "value": int(count), "unit": unit}}
    return None
