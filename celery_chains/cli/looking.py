"""The verbs that only read."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import click

from beatstore.db.transaction import Tx
from beatstore.model import Outcome, State, instant
from beatstore.model.errors import ChainsError, InvalidSchedule, NotFound
from beatstore.model.rows import BatchRow, FiringRow
from beatstore.queries import listings, search
from beatstore.schedules import zone
from celery_chains.cli import layouts, terminal
from celery_chains.cli.common import REFUSED, group_option, key_of, verb
from celery_chains.core.checks import as_instant
from celery_chains.core.runs import require as require_run
from celery_chains.core.schedules import preview
from celery_chains.operations import details, doctor, graphs, overview, paging, requests, serializers
from celery_chains.operations.operator import Operator, find, missing, require
from celery_chains.operations.serializers import Json

group = click.Group()

_TABLE_ROWS = 100

limit_option = click.option(
    "--limit", "-n", type=click.IntRange(1), help=f"At most this many rows. Default: {_TABLE_ROWS}, or all with --json."
)
task_option = click.option("--task", metavar="NAME", help="Only this Celery task.")


def _by_trigger(function: Callable[..., None]) -> Callable[..., None]:
    named = click.option("--trigger", metavar="NAME", help="The same as NAME.")(group_option(function))
    return click.argument("name", required=False)(named)


def _items(operator: Operator, listing: str, filters: dict[str, Any], size: int, *of: str) -> Iterator[Json]:
    cursor = None
    while True:
        page = paging.fetch(operator, listing, {**filters, "limit": size, "cursor": cursor}, *of)
        if not page.thorough and cursor is None:
            note = f"Past the first {search.WINDOW:,} triggers, a search finds only names that begin with the text."
            terminal.say(note, err=True)
        yield from page.items
        if (cursor := page.next) is None:
            return


def _list(operator: Operator, listing: str, *of: str, as_json: bool, limit: int | None = None, **filters: Any) -> None:
    items = _items(operator, listing, filters, min((limit or 10**6) + 1, requests.MOST_PER_PAGE), *of)
    if as_json:
        terminal.as_json_array(itertools.islice(items, limit))
        return
    limit = limit or _TABLE_ROWS
    with terminal.working(listing):
        found = list(itertools.islice(items, limit + 1))
    if not found:
        terminal.say("Nothing matches." if any(filters.values()) else layouts.EMPTY[listing])
        return
    terminal.table([layouts.ROWS[listing](operator, item) for item in found[:limit]])
    if len(found) > limit:
        terminal.say(f"Only the first {limit:,} are shown. Narrow the listing, raise --limit, or use --json.", err=True)


@verb(group, "list")
@click.option("--state", metavar="STATE", help=", ".join(State))
@click.option("--group", "-g", metavar="G", help="Only this group.")
@task_option
@click.option("--search", metavar="TEXT", help="Only triggers with this in their name, group or task.")
@limit_option
def list_(operator: Operator, **options: Any) -> None:
    """List triggers and unfinished jobs."""
    _list(operator, "triggers", **options)


@verb(group, "show")
@click.argument("name")
@group_option
def show(operator: Operator, name: str, group: str | None, as_json: bool) -> None:
    """Explain why a trigger is, or is not, running. NAME may be the id of a job, firing or batch."""
    key = key_of(name, group)

    def look(tx: Tx) -> tuple[str, Json]:
        if row := find(tx, key):
            if row.is_job and not row.recurring and (firing := tx.get(FiringRow, row.id)):  # its state is "complete"
                return "job", details.job(operator, tx, firing)
            return "trigger", details.trigger(operator, tx, row) | {
                "timeline": details.timeline(operator, tx, row.key, row, 5)
            }
        if step := details.find_step(tx, name) or listings.last_record(tx, key):
            return "job", details.job(operator, tx, step)
        if batch := tx.get(BatchRow, name):
            return "batch", serializers.batch(operator, batch)
        raise missing(tx, key)

    kind, shape = operator.read(look)
    if as_json:
        terminal.as_json(shape)
        return
    terminal.fields(layouts.DETAILS[kind](operator, shape))
    _traceback(shape)
    if shape.get("timeline"):
        click.echo()
        terminal.table([layouts.event(operator, event) for event in shape["timeline"]])


@verb(group, "next")
@click.argument("text", metavar="NAME|EXPRESSION")
@group_option
@click.option("--count", "-n", type=click.IntRange(1, requests.MOST_PER_PAGE), default=5, show_default=True)
@click.option("--tz", metavar="ZONE", help="The zone in which an expression is read and times are shown.")
@click.option("--after", metavar="TIME", help="For an expression: count from this time, not from now.")
def next_(
    operator: Operator, text: str, group: str | None, count: int, tz: str | None, after: str | None, as_json: bool
) -> None:
    """Show the next slots of a trigger, or of an expression such as "0 2 * * *"."""
    if tz is not None:
        operator.zone = zone(tz)
    heading, slots = _stored_slots(operator, text, group, count, after) or _typed_slots(operator, text, count, after)
    if as_json:
        local = [slot.astimezone(operator.zone).isoformat() for slot in slots]
        terminal.as_json_array({"scheduled_at": a.isoformat(), "local": b} for a, b in zip(slots, local, strict=True))
        return
    terminal.say(heading)
    if slots:
        terminal.table([layouts.slot(operator, slot) for slot in slots])


def _stored_slots(
    operator: Operator, text: str, group: str | None, count: int, after: str | None
) -> tuple[str, list[datetime]] | None:
    """None if the text is to be read as an expression, which needs no store."""

    def look(tx: Tx) -> tuple[str, list[datetime]]:
        row = require(tx, key_of(text, group))
        slots, shape = details.upcoming(tx, row, count), details.trigger(operator, tx, row)
        state = "" if slots and row.state == State.NORMAL else f" {shape['why']}"
        return f"{shape['schedule_text']}.{state}", [instant(slot) for slot in slots]

    problem = None
    try:
        requests.read_schedule(text)
    except InvalidSchedule as error:
        problem = error
    if problem is None and group is None and (after or "*" in text or "=" in text):
        return None
    try:
        found = operator.read(look)
    except ChainsError as error:
        if group is None and problem is None:
            return None
        if group is None and (len(text.split()) >= 5 or "=" in text or text.startswith("@")):
            raise problem or error from None
        if group is None and isinstance(error, NotFound):
            raise NotFound(f'{error} Nor is that an expression such as "0 2 * * *" or "every 5 minutes".') from None
        raise
    if after:
        raise click.UsageError("--after is for an expression. A stored trigger goes on from where it stands.")
    return found


def _typed_slots(operator: Operator, text: str, count: int, after: str | None) -> tuple[str, list[datetime]]:
    schedule = requests.read_schedule(text).in_zone(operator.zone.key)
    slots = preview(schedule, as_instant(after, "--after") if after else datetime.now(UTC), count)
    return schedule.describe() + ("." if slots else ". It has no slot left."), slots


@verb(group, "history")
@_by_trigger
@task_option
@click.option("--outcome", metavar="OUTCOME", help=", ".join(Outcome))
@click.option("--batch", metavar="ID", help="Only the members of this batch.")
@limit_option
def history(operator: Operator, name: str | None, trigger: str | None, **options: Any) -> None:
    """List how firings ended, newest first."""
    _list(operator, "history", trigger=name or trigger, **options)


@verb(group, "runs")
@_by_trigger
@click.option("--outcome", metavar="OUTCOME", help="succeeded, failed, cancelled, vetoed")
@click.option("--since", metavar="TIME", help="Only slots from this time on, such as 2030-01-31T00:00Z.")
@click.option("--until", metavar="TIME")
@limit_option
def runs(operator: Operator, name: str | None, trigger: str | None, **options: Any) -> None:
    """List runs, newest first, unfinished ones too."""
    _list(operator, "runs", trigger=name or trigger, **options)


@verb(group, "run")
@click.argument("id")
@click.option("--steps", is_flag=True, help="List its tasks instead.")
@limit_option
def run_(operator: Operator, id: str, steps: bool, **options: Any) -> None:
    """Show the run of a job, firing or batch: how far it has come, and what failed."""
    id = requests.Id.of({"id": id}).id
    if steps:
        _list(operator, "steps", id, **options)
        return
    shape = operator.read(lambda tx: details.run(operator, tx, require_run(tx, id)))
    if options["as_json"]:
        terminal.as_json(shape)
        return
    terminal.fields(layouts.DETAILS["run"](operator, shape))
    if shown := shape["failures"] or shape["unfinished"]:
        click.echo()
        terminal.table([layouts.ROWS["steps"](operator, step) for step in shown])
        _traceback(shown[0])


def _traceback(shape: Json) -> None:
    if shape.get("traceback"):
        click.echo()
        for line in shape["traceback"].splitlines():
            terminal.say(line)


@verb(group, "misfires")
@_by_trigger
@click.option("--reason", metavar="REASON", help="missed, overlap")
@limit_option
def misfires(operator: Operator, name: str | None, trigger: str | None, **options: Any) -> None:
    """List slots that were missed, or skipped for an overlap, newest first."""
    _list(operator, "misfires", trigger=name or trigger, **options)


@verb(group, "batches")
@click.argument("id", required=False)
@click.option("--active/--finished", default=None, help="Only those with, or without, members that have not ended.")
@limit_option
def batches(operator: Operator, id: str | None, active: bool | None, **options: Any) -> None:
    """List batches, newest first, or the members of the batch ID."""
    if id is None:
        _list(operator, "batches", active=active, **options)
    else:
        _list(operator, "members", requests.Id.of({"id": id}).id, **options)


@verb(group, "running")
@click.option("--include-queued", is_flag=True, help="Also those that no worker has started.")
@limit_option
def running(operator: Operator, **options: Any) -> None:
    """List the firings that workers are running."""
    _list(operator, "running", **options)


@verb(group, "nodes")
def nodes(operator: Operator, as_json: bool) -> None:
    """List the schedulers and workers that the store knows."""
    _list(operator, "nodes", as_json=as_json)


@verb(group, "limits")
@limit_option
def limits(operator: Operator, **options: Any) -> None:
    """List the limits' keys and the exclusive names that are in use."""
    _list(operator, "limits", **options)


@verb(group, "events")
@limit_option
def events(operator: Operator, **options: Any) -> None:
    """List the events that steps are waiting for."""
    _list(operator, "events", **options)


@verb(group, "audit")
@click.option("--who", metavar="USER")
@limit_option
def audit(operator: Operator, **options: Any) -> None:
    """List who changed what from the pages, the API or the command line, newest first."""
    _list(operator, "audit", **options)


@verb(group, "overview")
def overview_(operator: Operator, as_json: bool) -> None:
    """Show what needs a person now."""
    shape = {"problems": overview.problems(operator), **operator.read(lambda tx: overview.of_store(operator, tx))}
    if as_json:
        terminal.as_json(shape)
        return
    for title, rows in (parts := layouts.overview(operator, shape)):
        terminal.say(title)
        terminal.table(rows)
        click.echo()
    if not parts:
        terminal.say("Nothing needs a person.")


@verb(group, "graph")
@click.argument("name", required=False)
@group_option
@click.option("--mermaid", is_flag=True, help="Print a Mermaid flowchart.")
@click.option("--format", "form", type=click.Choice(["tree", "mermaid"]), default="tree", show_default=True)
@click.option("--limit", "-n", type=click.IntRange(2, 100_000), default=200, show_default=True, help="Most boxes.")
def graph(
    operator: Operator, name: str | None, group: str | None, mermaid: bool, form: str, limit: int, as_json: bool
) -> None:
    """Draw the tree around a trigger, job, firing, batch or task. With no NAME: all links and all that awaits."""
    with terminal.working("graph"):
        if name is None:
            boxes = operator.read(lambda tx: graphs.overview(tx, limit))
        else:
            boxes = operator.read(
                lambda tx: graphs.around(tx, graphs.locate(tx, key_of(name, group)), limit, limit // 10)
            )
    if as_json:
        terminal.as_json_array(boxes)
    else:
        lines = graphs.as_mermaid(boxes) if mermaid or form == "mermaid" else graphs.as_tree(boxes)
        click.echo("\n".join(lines) or "There are no links, and no continuation is awaiting.")


@verb(group, "doctor")
@click.option("--only", type=click.Choice(doctor.CHECKS), multiple=True, help="Run only this check. Can be repeated.")
def doctor_(operator: Operator, only: tuple[str, ...], as_json: bool) -> None:
    """Check the store, the broker, the nodes and the triggers. Exits with 1 if there is a problem."""
    with terminal.working("doctor"):
        findings = list(doctor.examine(operator, only or doctor.CHECKS))
    if as_json:
        terminal.as_json_array(map(asdict, findings))
    else:
        terminal.table(
            [{"Check": f.check, "Status": f.status, "Finding": f"{f.message} {f.fix or ''}".strip()} for f in findings]
        )
    if any(finding.status == doctor.PROBLEM for finding in findings):
        click.get_current_context().exit(REFUSED)
