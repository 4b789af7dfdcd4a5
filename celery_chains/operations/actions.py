"""The calls of `Chains` that change the store, each with a sentence that says what it did."""

from collections.abc import Callable
from typing import Any

from beatstore.commands import backfilling, retrying
from beatstore.model import Key, Outcome, State, instant, micros
from beatstore.model.errors import NotFound
from beatstore.model.rows import BatchRow, TriggerRow
from beatstore.queries import listings, related, stats
from celery_chains.client.handles import Job
from celery_chains.core.checks import as_instant
from celery_chains.operations import filters, requests, words
from celery_chains.operations.operator import Operator, find, missing, require
from celery_chains.operations.requests import BadField
from celery_chains.operations.serializers import Json


def _done(changed: bool, yes: str, no: str = "", **more: Any) -> Json:
    return {"changed": changed, "message": yes if changed else no, **more}


def _stored(operator: Operator, key: Key) -> TriggerRow:
    return operator.read(lambda tx: require(tx, key))


def pause(operator: Operator, key: Key, reason: str | None = None) -> Json:
    row = _stored(operator, key)
    why_not = "is paused already" if row.state == State.PAUSED else f"is {row.state}, so it cannot be paused"
    return _done(
        operator.doing("pause", key, reason or "").pause(row.key, reason), f"Paused {key}.", f"{key} {why_not}."
    )


def resume(operator: Operator, key: Key) -> Json:
    row = _stored(operator, key)
    return _done(operator.doing("resume", key).resume(row.key), f"Resumed {key}.", f"{key} is {row.state}, not paused.")


def fire(operator: Operator, key: Key) -> Json:
    before = _stored(operator, key)
    if id := operator.doing("fire", key).fire_now(before.key):
        return _done(True, f"Fired {key} as {id}.", id=id)
    after = operator.read(lambda tx: find(tx, key))
    waits = after is not None and (not after.recurring or after.extra_slots not in (None, before.extra_slots))
    fate = (
        "This one waits its turn, and will run" if waits else f"This one was skipped, as its policy is {before.overlap}"
    )
    return _done(waits, *[f"{key} did not fire now, since an unfinished firing is in the way. {fate}."] * 2, id=None)


def reset(operator: Operator, key: Key) -> Json:
    row = operator.read(lambda tx: find(tx, key))  # a declared trigger that is gone can be reset too
    try:
        changed = operator.doing("reset", key).reset(row.key if row else key)
    except NotFound:
        raise operator.read(lambda tx: missing(tx, key)) from None
    yes = f"Reset {key}." + " Beat will store it again." * (row is None)
    return _done(changed, yes, f"{key} is not parked in error, so there is nothing to reset.")


def remove(operator: Operator, key: Key) -> Json:
    removed = operator.doing("remove", key).remove(_stored(operator, key).key)
    return _done(removed, f"Removed {key}.", f"{key} is gone already.")


def start(operator: Operator, key: Key) -> Json:
    row = _stored(operator, key)
    started = Job(row.id, operator.doing("start", key)._scope).start()
    return _done(started, f"Started {key}.", f"{key} is {row.state}, not held.")


def cancel_backfill(operator: Operator, key: Key) -> Json:
    row = _stored(operator, key)
    changed = row.recurring and operator.doing("cancel", key, "its backfill").cancel(row.key)
    return _done(changed, f"Cancelled what was left of the backfill of {key}.", f"No backfill of {key} is waiting.")


#: The actions that need nothing but a trigger's key.
ON_A_TRIGGER: dict[str, Callable[[Operator, Key], Json]] = {
    verb.__name__: verb for verb in (pause, resume, fire, reset, remove, start, cancel_backfill)
}


def backfill(operator: Operator, key: Key, asked: requests.Backfill) -> Json:
    start, end = as_instant(asked.start, "start"), as_instant(asked.end, "end")
    if fault := operator.read(lambda tx: backfilling.fault_of_period(micros(start), micros(end), tx.now)):
        raise BadField(*fault)
    row, period = _stored(operator, key), f"from {operator.clock(start)} to {operator.clock(end)}"
    chains = operator.chains if asked.dry_run else operator.doing("backfill", key, period)
    count = chains.backfill(row.key, asked.start, asked.end, again=asked.again, dry_run=asked.dry_run)
    some = f"{words.counted(count, 'slot')} of {key} {period} {'would' if asked.dry_run else 'will'} run"
    some += " once it is resumed." if row.is_paused or operator.read(stats.pause_of_all) else "."
    none = f"{key} has no slot {period}" + (
        "." if asked.again else ", other than any that have succeeded or are under way."
    )
    return _done(count > 0, some, none, count=count) | ({"changed": False} if asked.dry_run else {})


def pause_group(operator: Operator, group: str) -> Json:
    changed = operator.doing("pause", f"the group {group}").pause_group(group)
    return _done(changed, f"Paused the group {group}.", f"The group {group} is paused already.")


def resume_group(operator: Operator, group: str) -> Json:
    changed = operator.doing("resume", f"the group {group}").resume_group(group)
    return _done(changed, f"Resumed the group {group}.", f"The group {group} is not paused.")


def pause_all(operator: Operator, reason: str | None) -> Json:
    changed = operator.doing("pause", "everything", reason or "").pause_all(reason)
    return _done(changed, "Paused everything. What is running finishes.", "Everything is paused already.")


def resume_all(operator: Operator) -> Json:
    changed = operator.doing("resume", "everything").resume_all()
    return _done(changed, "Resumed everything. Other pauses stay.", "Not everything was paused.")


def cancel(operator: Operator, id: str, terminate: bool) -> Json:
    changed = operator.doing("terminate" if terminate else "cancel", id).cancel(id, terminate)
    no = f"{id} has finished already."
    return _still_stopping(operator, changed, id, terminate) or _done(changed, f"Cancelled {id}.", no)


def cancel_run(operator: Operator, id: str, terminate: bool) -> Json:
    id = operator.chains.get_run(id).id
    changed = operator.doing("terminate" if terminate else "cancel", f"the run {id}").get_run(id).cancel(terminate)
    no = f"The run {id} has nothing left to cancel."
    return _still_stopping(operator, changed, id, terminate) or _done(changed, f"Cancelled the run {id}.", no)


def _still_stopping(operator: Operator, changed: bool, id: str, terminate: bool) -> Json | None:
    """What to say if something is still running, which may yet succeed."""
    if not (changed and operator.read(lambda tx: related.is_stopping(tx, id))):
        return None
    how = (
        "is being terminated"
        if terminate
        else "has not stopped yet. A task that does not look for that runs to its end"
    )
    return _done(True, f"Asked {id} to stop. What is running {how}.", unfinished=True)


def emit(operator: Operator, name: str, payload: dict[str, Any]) -> Json:
    again = f"The event {name} has been emitted already, and only the first counts."
    return _done(operator.doing("emit", name).emit(name, payload), f"Emitted {name}.", again)


def forget(operator: Operator, name: str) -> Json:
    changed = operator.doing("forget", name).forget(name)
    return _done(changed, f"Forgot the event {name}.", f"The event {name} has not been emitted.")


def _retried(count: int, what: str) -> Json:
    none = f"No step of {what} failed or was lost that has not been retried."
    return _done(count > 0, f"Retrying {words.counted(count, 'step')} of {what}.", none, count=count)


def retry_run(operator: Operator, id: str) -> Json:
    id = operator.chains.get_run(id).id
    return _retried(operator.doing("retry", f"the run {id}").get_run(id).retry(), f"the run {id}")


def retry_batch(operator: Operator, id: str) -> Json:
    return _retried(operator.doing("retry", f"the batch {id}").get_batch(id).retry(), f"the batch {id}")


def retry(operator: Operator, id: str) -> Json:
    if already := operator.read(lambda tx: retrying.retried_as(tx, id)):
        return _done(
            False, "", f"{id} has been retried already" + (f", as {already}." if already != id else "."), id=already
        )
    if operator.read(lambda tx: (batch := tx.get(BatchRow, id)) and not batch.canvas):
        return retry_batch(operator, id)
    try:
        job = operator.doing("retry", id).retry(id)
    except NotFound:
        if last := operator.read(lambda tx: listings.last_record(tx, Key(id)) or listings.last_record(tx, task=id)):
            ending = f"Its last firing, {last.id}, ended as {last.outcome}."
            raise NotFound(f"{id} is a name, and retry takes the id of a job or firing. {ending}") from None
        raise
    return _done(
        True, f"Retrying what failed in {id}." if job.id == id else f"Retrying {id} as the new job {job.id}.", id=job.id
    )


def retry_all(operator: Operator, asked: requests.RetryAll) -> Json:
    """Retry all that match. Given the `until` that a dry run returns, it retries nothing newer than was counted."""
    key, now = operator.read(lambda tx: (filters.key_of(tx, asked.trigger, asked.group), instant(tx.now)))
    until, task = min(asked.until or now, now), filters.trimmed(asked.task)
    group = None if key else filters.trimmed(asked.group)
    if key and not operator.read(lambda tx: find(tx, key) or listings.last_record(tx, key)):
        raise operator.read(lambda tx: missing(tx, key))
    parts = [f"that ended as {asked.outcome}" + " or lost" * (asked.outcome == Outcome.FAILED)]
    parts += [f"of the {kind} {name}" for kind, name in (("task", task), ("trigger", key), ("group", group)) if name]
    parts += [f"{word} {operator.clock(time)}" for word, time in (("since", asked.since), ("until", until)) if time]
    chains = operator.chains if asked.dry_run else operator.doing("retry", "all steps", ", ".join(parts))
    count = chains.retry_all(
        asked.outcome, task=task, trigger=key, group=group, since=asked.since, until=until, dry_run=asked.dry_run
    )
    some = f"{'Would retry' if asked.dry_run else 'Retrying'} {words.counted(count, 'step')} {', '.join(parts)}."
    done = _done(count > 0, some, f"There is no step left to retry {', '.join(parts)}.", count=count, until=until)
    return done | ({"changed": False} if asked.dry_run else {})
