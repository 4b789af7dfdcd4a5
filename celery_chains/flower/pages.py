"""The pages under /chains/. They only read: their buttons call the API."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from beatstore.db.transaction import Tx
from beatstore.model import Key
from beatstore.model.errors import ChainsError
from beatstore.model.rows import BatchRow
from beatstore.model.states import NodeKind
from beatstore.queries import limits, listings, related, runs, search, shapes, stats
from celery_chains.core.runs import require as require_run
from celery_chains.flower.guard import Guarded
from celery_chains.flower.view import COUNTED, View
from celery_chains.operations import details, doctor, graphs, overview, paging, requests, run_graphs, serializers
from celery_chains.operations.operator import find, missing, require
from celery_chains.operations.serializers import Json

_ROWS, _BOXES, _STRIP, _TIMELINE = 50, 80, 12, 20
_GRID, _GROUPS, _EXAMPLES = 20, 200, 3
_USUAL = {"running": {"include_queued": True}}
_STATIC = Path(__file__).with_name("static")


def _picture_of(tx: Tx, row: shapes.Step | BatchRow) -> list[Json]:
    """Its run or, if it awaits a trigger and so has none yet, the tree around it."""
    if (run := runs.find(tx, row.id)) is None:
        return graphs.around(tx, row, _BOXES)
    return [box | {"focus": box["id"] == row.id} for box in run_graphs.of_run(tx, run)[0]]


class Page(Guarded):
    section = "triggers"

    def refuse_anonymous(self) -> None:
        if self.writes:
            super().refuse_anonymous()
        self.redirect(f"{self.get_login_url()}?{urlencode({'next': self.request.uri})}")

    def get_template_namespace(self) -> dict[str, Any]:
        return {**super().get_template_namespace(), "v": View(self, self.section)}

    async def show(self, template: str, look: Callable[[Tx], dict[str, Any]]) -> None:
        def gather(tx: Tx) -> dict[str, Any]:
            banners = {
                "no_scheduler": NodeKind.SCHEDULER not in stats.live_counts(tx),
                "pause_of_all": stats.pause_of_all(tx),
            }
            return {"refusal": None, **look(tx), **banners}

        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Frame-Options", "SAMEORIGIN")  # a framed page could be made to press its own buttons
        self.render(f"chains/{template}.html", **await self.read(gather))

    def asked(self, listing: str, **usual: Any) -> Any:
        """A page's address may carry more than its filters, and a page is never longer than usual."""
        model = paging.LISTINGS[listing][0]
        given = {name: value for name, value in self.filters().items() if name in model.model_fields and value.strip()}
        return model.of({**usual, **self.operator.with_times_read(given), "limit": _ROWS})

    def listed(self, tx: Tx, listing: str) -> dict[str, Any]:
        """A filter that cannot be used is said on the page itself, whose form can mend it."""
        model, read = paging.LISTINGS[listing]
        try:
            asked = self.asked(listing, **_USUAL.get(listing, {}))
            return {"page": read(self.operator, tx, asked), "asked": asked}
        except requests.BadField as error:
            return {"page": paging.Page([], None), "asked": model(), "refusal": str(error)}

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if not isinstance(error, ChainsError):
            super().write_error(status_code, **kwargs)
            return
        status_code, message = self.failure(error)
        self.set_status(status_code)
        self.render("chains/trouble.html", status=status_code, message=message, no_scheduler=False, pause_of_all=None)


class Overview(Page):
    section = "overview"

    async def get(self) -> None:
        problems = await self.ask(lambda: overview.problems(self.operator))
        await self.show("overview", lambda tx: {"problems": problems, **overview.of_store(self.operator, tx)})


class Triggers(Page):
    async def get(self) -> None:
        def look(tx: Tx) -> dict[str, Any]:
            listed = self.listed(tx, "triggers")
            named = {
                Key(item["name"], item["group"]): item for item in listed["page"].items if item["name"] != item["id"]
            }
            for key, outcomes in related.recent_outcomes(tx, [*named], _STRIP).items():
                named[key]["recent"] = outcomes
            counts = stats.state_counts(tx, COUNTED, listed["asked"].group)
            return listed | {
                "counts": counts,
                "groups": search.groups(tx, _GROUPS),
                "paused_groups": stats.paused_groups(tx),
            }

        await self.show("triggers", look)


class Editor(Page):
    async def get(self, group: str | None = None, name: str = "") -> None:
        def look(tx: Tx) -> dict[str, Any]:
            row = None if group is None else require(tx, self.key(group, name))
            known = {task for node in stats.nodes(tx) for task in json.loads(node.tasks)} | set(
                self.operator.runtime.tasks
            )
            tasks = sorted(task for task in known if not task.startswith("celery."))
            return {
                "key": row and row.key,
                "item": row and serializers.trigger(self.operator, row),
                "tasks": tasks,
                "is_form": True,
            }

        await self.show("edit", look)


class OneTrigger(Page):
    async def get(self, group: str, name: str) -> None:
        key, operator = self.key(group, name), self.operator

        def look(tx: Tx) -> dict[str, Any]:
            row = find(tx, key)
            stored_key = row.key if row else key
            last = listings.last_record(tx, stored_key)
            is_declared = related.is_declared(tx, stored_key)
            if row is None and last is None and not is_declared:
                raise missing(tx, key)
            running = related.unfinished(tx, row.id, 1) if row and not row.recurring else []
            return {
                "key": stored_key,
                "item": row and details.trigger(operator, tx, row),
                "timeline": details.timeline(operator, tx, stored_key, row, _TIMELINE),
                "tree": graphs.around(tx, running[0] if running else row, _BOXES) if row and not row.canvas else [],
                "last_tree": _picture_of(tx, last) if last else [],
                "grid": run_graphs.grid(operator, tx, stored_key, _GRID),
                "is_declared": is_declared,
            }

        await self.show("trigger", look)


class OneJob(Page):
    section = "history"

    async def get(self, id: str) -> None:
        id = self.id(id)

        def look(tx: Tx) -> dict[str, Any]:
            row = details.require_step(tx, id)
            return {"item": details.job(self.operator, tx, row), "tree": _picture_of(tx, row)}

        await self.show("job", look)


class OneRun(Page):
    section = "runs"

    async def get(self, id: str) -> None:
        id = self.id(id)

        def look(tx: Tx) -> dict[str, Any]:
            boxes, is_whole = run_graphs.of_run(tx, run := require_run(tx, id))
            return {"item": details.run(self.operator, tx, run), "boxes": boxes, "is_whole": is_whole}

        await self.show("run", look)


class Listing(Page):
    async def get(self, listing: str) -> None:
        self.section = listing
        await self.show(listing, lambda tx: self.listed(tx, listing))


class Limits(Page):
    section = "limits"

    async def get(self) -> None:
        def look(tx: Tx) -> dict[str, Any]:
            page = paging.limits(self.operator, tx, self.asked("limits"), examples=_EXAMPLES)
            events = paging.events(self.operator, tx, requests.Paged(limit=_ROWS))
            for item in events.items:
                item["examples"] = limits.first_expecting(tx, item["name"], _EXAMPLES)
            return {"page": page, "events": events}

        await self.show("limits", look)


class OneBatch(Page):
    section = "batches"

    async def get(self, id: str) -> None:
        id, asked = self.id(id), self.asked("members")

        def look(tx: Tx) -> dict[str, Any]:
            row = paging.require_batch(tx, id)
            return {
                "batch": serializers.batch(self.operator, row),
                "unsuccessful": shapes.unsuccessful(tx, id) if row.failed else Counter(),
                "page": paging.members(self.operator, tx, asked, id),
                "tree": _picture_of(tx, row),
            }

        await self.show("batch", look)


class Graph(Page):
    section = "graph"

    async def get(self) -> None:
        def look(tx: Tx) -> dict[str, Any]:
            links = [
                box | {"has_history": bool(listings.last_record(tx, task=box["task"]))} for box in graphs.of_links(tx)
            ]
            return {"links": links, "tree": graphs.awaiting(tx, _BOXES)}

        await self.show("graph", look)


class Nodes(Page):
    section = "nodes"

    async def get(self) -> None:
        checks = [check for check in doctor.CHECKS if check != "broker"]  # Flower has a page for the broker
        findings = await self.ask(lambda: list(doctor.examine(self.operator, checks)))
        await self.show(
            "nodes", lambda tx: {"page": paging.nodes(self.operator, tx, requests.Paged()), "findings": findings}
        )


class Asset(Page):
    def get(self, name: str) -> None:
        self.set_header("Content-Type", f"text/{'css' if name.endswith('css') else 'javascript'}; charset=utf-8")
        self.set_header("Cache-Control", "no-cache")
        self.write((_STATIC / name).read_bytes())


ROUTES: list[tuple[Any, ...]] = [
    ("/chains/?", Overview),
    ("/chains/triggers/?", Triggers),
    ("/chains/new", Editor),
    ("/chains/triggers/(?P<group>[^/]+)/(?P<name>[^/]+)/edit", Editor),
    ("/chains/runs/(?P<id>[^/]+)", OneRun),
    ("/chains/limits/?", Limits),
    ("/chains/triggers/(?P<group>[^/]+)/(?P<name>[^/]+)", OneTrigger),
    ("/chains/jobs/(?P<id>[^/]+)", OneJob),
    ("/chains/(?P<listing>runs|history|misfires|batches|running|audit)/?", Listing),
    ("/chains/batches/(?P<id>[^/]+)", OneBatch),
    ("/chains/graph/?", Graph),
    ("/chains/nodes/?", Nodes),
    (r"/chains/static/(?P<name>chains\.css|chains\.js)", Asset),
]
