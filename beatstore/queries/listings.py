"""Read-only listings. Each returns one page, and takes the last row of the page before."""

from typing import Any

from beatstore.db.transaction import R, Tx
from beatstore.engine import exclusives
from beatstore.engine.history import latest
from beatstore.model import Key, Outcome, State
from beatstore.model.cluster_rows import AuditRow
from beatstore.model.key_rows import LimitRow
from beatstore.model.rows import BatchRow, FiringRow, MisfireRow, RecordRow, TriggerRow
from beatstore.model.states import Stage

# A trigger is stored as blocked only once it is due, so that taking a name costs the same however many share it.
NAME_IS_TAKEN = (
    "t.is_step IS NULL AND t.exclusive_name IN :taken "
    "AND NOT EXISTS (SELECT 1 FROM {firings} f WHERE f.trigger_id = t.id AND f.exclusive_id IS NOT NULL)"
)
# A one-off that has fired is stored as complete, whatever its firing waits for.
WAITS_FOR_A_LIMIT = "EXISTS (SELECT 1 FROM {firings} f WHERE f.trigger_id = t.id AND f.line IS NOT NULL)"


def where(conditions: list[str], **equal: Any) -> tuple[str, dict[str, Any]]:
    given = {column: value for column, value in equal.items() if value is not None}
    conditions = [*conditions, *(f"t.{column} = :is_{column}" for column in given)]
    clause = f"WHERE {' AND '.join(conditions)}" if conditions else ""
    return clause, {f"is_{column}": value for column, value in given.items()}


def show_blocked(tx: Tx, rows: list[TriggerRow]) -> list[TriggerRow]:
    """Show as blocked, without saving them, those whose exclusive name is taken or whose firing waits for a limit."""
    ids = {row.id: exclusives.id_of(row.exclusive_name) for row in rows if row.exclusive_name and not row.is_step}
    holders = {name.id: name.trigger_id for name in tx.find(LimitRow, "id", ids.values())}
    fired = (row.id for row in rows if row.state == State.COMPLETE)
    in_line = {firing.trigger_id for firing in tx.find(FiringRow, "trigger_id", fired, also="AND t.line IS NOT NULL")}
    for row in rows:
        if row.id in in_line or (row.state == State.NORMAL and holders.get(ids.get(row.id, "")) not in (None, row.id)):
            row.state = State.BLOCKED
    return rows


def beyond(tx: Tx, after: Key | None, group: str | None) -> tuple[list[str], dict[str, Any]]:
    """The condition "after this key", and its parameters, for a listing that may be narrowed to one group."""
    if after is None or (group is not None and group > after.group):
        return [], {}
    # Beside an equality on the group, a comparison of whole keys would read the group from its start.
    return [tx.dialect.beyond_key() if group is None else "t.name > :name"], {"grp": after.group, "name": after.name}


def triggers(
    tx: Tx,
    limit: int,
    after: Key | None = None,
    state: State | None = None,
    group: str | None = None,
    task: str | None = None,
    also: str = "",
    **values: Any,
) -> list[TriggerRow]:
    """Triggers in the order of their keys. `also` is a further condition, and `values` are its parameters."""
    if after and group is not None and group < after.group:
        return []
    common, position = beyond(tx, after, group)
    common, values = [*common, also] if also else common, values | position

    def page(stored_state: State | None, *conditions: str) -> list[TriggerRow]:
        clause, given = where([*conditions, *common], state=stored_state, grp=group, task=task)
        return tx.select(TriggerRow, f"{clause} ORDER BY t.grp, t.name LIMIT {limit}", **given, **values)

    rows = []
    for stored_state, condition in shown_as_blocked(tx, values) if state else ():
        if state is stored_state:
            common.append(f"NOT COALESCE({condition}, FALSE)")
        elif state is State.BLOCKED:
            rows += page(stored_state, condition)
    return show_blocked(tx, sorted(rows + page(state), key=lambda row: (row.grp, row.name))[:limit])


def shown_as_blocked(tx: Tx, values: dict[str, Any]) -> list[tuple[State, str]]:
    """The stored states of which some triggers may be blocked just now, with their conditions, which need `values`."""
    held = tx.rows("SELECT id, name FROM {limits} WHERE firing_id IS NOT NULL")
    values["taken"] = [name for id, name in held if id == exclusives.id_of(name)]
    found = [(State.NORMAL, NAME_IS_TAKEN)] if values["taken"] else []
    return [*found, (State.COMPLETE, WAITS_FOR_A_LIMIT)] if tx.rows("SELECT 1 FROM {waiting_lines} LIMIT 1") else found


def history(
    tx: Tx,
    limit: int,
    before: int | None = None,
    trigger: Key | str | None = None,
    task: str | None = None,
    outcome: Outcome | None = None,
    batch: str | None = None,
    run: str | None = None,
    group: str | None = None,
    since: int | None = None,
    until: int | None = None,
) -> list[RecordRow]:
    """Records, newest first. A `trigger` that is no key is a job's id. The period is that in which they ended."""
    which = {"grp": trigger.group, "name": trigger.name} if isinstance(trigger, Key) else {"id": trigger, "grp": group}
    filters: dict[str, Any] = {"task": task, "outcome": outcome, "batch_id": batch, "run_id": run, **which}
    if group not in (None, filters["grp"]):
        return []
    bounds = {"t.finished_at >= :since": since, "t.finished_at <= :until": until}
    if column := "batch_id" if batch else "run_id" if run else None:
        # No index has these records in this order, so the search is kept to the stretch in which they lie.
        stretch = f"SELECT MIN(seq + 0), MAX(seq + 0) FROM {{history}} WHERE {column} = :id"
        first, last = tx.rows(stretch, id=filters[column])[0]
        if first is not None:
            bounds["t.seq >= :first"] = first
            return _newest(tx, RecordRow, limit, min(last + 1, before or last + 1), None, filters, bounds)
        if batch or filters.get("id") not in (None, run):
            return []
        filters |= {"run_id": None, "id": run}  # a run of one step
    rare = outcome not in (None, Outcome.SUCCEEDED, Outcome.SENT)
    choices = ("id", "name", "outcome" if rare else "task", "outcome")
    index = next((column for column in choices if filters.get(column) is not None), None)
    return _newest(tx, RecordRow, limit, before, {"id": None, "name": "grp"}.get(str(index), index), filters, bounds)


def last_record(tx: Tx, trigger: Key | None = None, task: str | None = None) -> RecordRow | None:
    return next(iter(history(tx, 1, trigger=trigger, task=task)), None)


def last_position(tx: Tx) -> int:
    return int(tx.value("SELECT MAX(seq) FROM {history}") or 0)


def _newest(
    tx: Tx,
    kind: type[R],
    limit: int,
    before: int | None,
    index: str | None,
    filters: dict[str, Any],
    bounds: dict[str, int | None] | None = None,
) -> list[R]:
    """`bounds` are conditions that end in a parameter, each with its value or None."""
    bounds = {
        each: value for each, value in ({"t.seq < :before": before} | (bounds or {})).items() if value is not None
    }
    conditions, order = list(bounds), "t.seq DESC"
    if index:
        condition, order = tx.dialect.newest_with(index, "value")
        conditions.append(condition)
    clause, given = where(conditions, **{column: value for column, value in filters.items() if column != index})
    values: dict[str, Any] = {each.rpartition(":")[2]: value for each, value in bounds.items()}
    values |= {"value": filters.get(index or ""), **given}
    return tx.select(kind, f"{clause} ORDER BY {order} LIMIT {limit}", **values)


def misfires(
    tx: Tx,
    limit: int,
    before: int | None = None,
    trigger: Key | None = None,
    reason: str | None = None,
    group: str | None = None,
) -> list[MisfireRow]:
    """Newest first."""
    filters = {"grp": trigger.group if trigger else group, "name": trigger and trigger.name, "reason": reason}
    return _newest(tx, MisfireRow, limit, before, None if trigger is None else "grp", filters)


def audit(tx: Tx, limit: int, before: tuple[int, str] | None = None, who: str | None = None) -> list[AuditRow]:
    """Newest first."""
    clause, given = where(["t.recorded_at <= :at AND (t.recorded_at < :at OR t.id < :id)"] if before else [], who=who)
    given |= dict(zip(("at", "id"), before or (), strict=False))
    return tx.select(AuditRow, f"{clause} ORDER BY t.recorded_at DESC, t.id DESC LIMIT {limit}", **given)


def groups_with(tx: Tx, name: str) -> list[str]:
    """The first few groups in which history has this name."""
    found, query = [""], "SELECT grp FROM {history} WHERE name = :name AND grp > :last ORDER BY name, grp LIMIT 1"
    while len(found) <= 5 and (group := tx.value(query, name=name, last=found[-1])) is not None:
        found.append(group)
    return found[1:]


def batch_called(tx: Tx, text: str) -> str | None:
    """The id of the newest batch that has this id or name, or whose id ends so."""
    query = f"SELECT MAX(id) FROM {{batches}} WHERE name = :text OR SUBSTR(id, {max(37 - len(text), 1)}) = :text"
    found: str | None = text if tx.get(BatchRow, text) else tx.value(query, text=text)
    return found


def batches(tx: Tx, limit: int, before: str | None = None, active: bool | None = None) -> list[BatchRow]:
    """Batches, newest first. Those of chains are left out."""
    which = {None: "TRUE", True: "t.finished_at IS NULL", False: "t.finished_at IS NOT NULL"}
    clause, _ = where([which[active], "COALESCE(t.canvas, '') <> 'chain'", *(["t.id < :before"] if before else [])])
    return tx.select(BatchRow, f"{clause} ORDER BY t.id DESC LIMIT {limit}", before=before)


def firings(tx: Tx, limit: int, after: str = "", only_running: bool = False) -> list[FiringRow]:
    clause, _ = where(["t.id > :after", *(["t.node IS NOT NULL"] if only_running else [])])
    return tx.select(FiringRow, f"{clause} ORDER BY t.id LIMIT {limit}", after=after)


def member_records(tx: Tx, batch: str, low: int, high: int) -> list[RecordRow]:
    """The last record of each member whose position is in the range, in order."""
    rest = "WHERE t.batch_id = :batch AND t.batch_index >= :low AND t.batch_index < :high"
    found = tx.select(RecordRow, rest, batch=batch, low=low, high=high)
    last = {row.batch_index: row for row in sorted(found, key=lambda row: (row.batch_index, row.seq))}
    return list(last.values())


def member_ids(tx: Tx, batch: str) -> list[str]:
    found = tx.rows(
        "SELECT batch_index, id FROM {triggers} WHERE batch_id = :batch "
        "UNION ALL SELECT batch_index, id FROM {history} WHERE batch_id = :batch "
        "UNION ALL SELECT batch_index, id FROM {firings} WHERE batch_id = :batch",
        batch=batch,
    )
    return [id for _, id in sorted(dict(sorted(map(tuple, found))).items())]  # a retry has a later id


def is_job(tx: Tx, id: str) -> bool:
    return bool(
        tx.rows(
            "SELECT 1 FROM {triggers} WHERE id = :id "
            "UNION ALL SELECT 1 FROM {firings} WHERE id = :id AND trigger_id = id "
            "UNION ALL SELECT 1 FROM {history} WHERE id = :id AND (trigger_id = id OR outcome = 'discarded')",
            id=id,
        )
    )


def outcome_of(tx: Tx, id: str) -> RecordRow | None:
    """A job's record, unless it has been reset or revived since and will have another."""
    if (record := latest(tx, id)) is None:
        return None
    if record.retried_as == id:
        return None
    if record.outcome not in (Outcome.NOT_EXECUTED, Outcome.DISCARDED):
        return record
    if trigger := tx.get(TriggerRow, id):
        return record if trigger.stage == Stage.ERROR and record.outcome == Outcome.NOT_EXECUTED else None
    return latest(tx, id)  # it may have run and ended between the two reads
