"""JSON under /api/chains/."""

import json
from collections.abc import Callable
from dataclasses import asdict
from http import HTTPStatus
from typing import Any, ClassVar

from tornado.web import HTTPError

from beatstore.model import Key
from beatstore.model.errors import ChainsError, ParentNotFound
from beatstore.model.text import masked
from celery_chains.core.runs import require as require_run
from celery_chains.flower.guard import NO_AUTHENTICATION, Guarded
from celery_chains.operations import (
    actions,
    details,
    doctor,
    editing,
    graphs,
    overview,
    paging,
    requests,
    run_graphs,
    serializers,
)
from celery_chains.operations.operator import require
from celery_chains.operations.serializers import Json

_LARGEST_BODY = 4 * 1024 * 1024
_BOXES = 200
#: The fields of each action that takes any.
_FIELDS: dict[Callable[..., Json], type[requests.Request]] = {
    actions.pause: requests.Pause,
    actions.pause_all: requests.Pause,
    actions.cancel: requests.Cancellation,
    actions.cancel_run: requests.Cancellation,
    actions.emit: requests.Emission,
}


class Api(Guarded):
    def prepare(self) -> None:
        if not self.trusted:
            raise HTTPError(401, NO_AUTHENTICATION)
        super().prepare()

    def body(self) -> dict[str, Any]:
        raw = self.request.body
        if len(raw) > _LARGEST_BODY:
            raise HTTPError(413, "The body is larger than 4 MiB.")
        try:
            given = json.loads(raw) if raw.strip() else {}
        except (ValueError, RecursionError) as error:
            raise requests.BadField("body", f"it is not JSON ({error}).") from None
        if not isinstance(given, dict):
            raise requests.BadField("body", "it must be a JSON object.")
        return given

    def arguments(self) -> dict[str, Any]:
        """A verb takes its arguments in the body or the query."""
        query = {name: value for name, value in self.filters().items() if name != "_xsrf"}
        return self.operator.with_times_read(query | self.body())

    def fields(self) -> requests.TriggerBody:
        return requests.TriggerBody.of(self.operator.with_times_read(self.body()))

    async def answer(self, work: Callable[[], Any]) -> None:
        self.write(serializers.plain(await self.ask(work)))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        message = (error.get_message() if isinstance(error, HTTPError) else None) or HTTPStatus(status_code).phrase
        if isinstance(error, ChainsError):
            status_code, message = self.failure(error)
        self.set_status(status_code)
        if status_code == 401 and self.application.options.basic_auth:
            self.set_header("WWW-Authenticate", 'Basic realm="flower"')
        field = "after" if isinstance(error, ParentNotFound) else getattr(error, "field", None)
        self.finish({"error": masked(message), "field": field})


class Verb(Api):
    """A POST that acts on what is stored. Its input is checked first, so any later refusal is for the state."""

    refusal_status = 409

    async def act(self, action: Callable[..., Json], *subject: Any) -> None:
        """Call the action with the request's fields as keywords."""
        asked = _FIELDS.get(action, requests.Request).of(self.arguments())
        await self.answer(lambda: action(self.operator, *subject, **dict(asked)))


class Listing(Api):
    async def get(self, listing: str, id: str | None = None) -> None:
        of, filters = [] if id is None else [self.id(id)], self.filters()
        page = await self.ask(lambda: paging.fetch(self.operator, listing, filters, *of))
        self.write({"items": page.items, "next": page.next} | ({} if page.thorough else {"partial": True}))


class Triggers(Listing):
    async def post(self, listing: str) -> None:
        body = self.fields()
        key = requests.Address.of({name: value for name in ("name", "group") if (value := getattr(body, name))}).key
        self.set_status(201)
        await self.answer(lambda: editing.create(self.operator, key, body))


class Everything(Verb):
    async def post(self, verb: str) -> None:
        if verb == "retry":
            asked = requests.RetryAll.of(self.arguments())
            await self.answer(lambda: actions.retry_all(self.operator, asked))
        else:
            await self.act(actions.pause_all if verb == "pause" else actions.resume_all)


class Overview(Api):
    async def get(self) -> None:
        problems = await self.ask(lambda: overview.problems(self.operator))
        self.write({"problems": problems, **await self.read(lambda tx: overview.of_store(self.operator, tx))})


class Preview(Api):
    async def get(self) -> None:
        await self.answer(lambda: details.preview(self.operator, requests.Preview.of(self.filters())))


class RunGraph(Api):
    async def get(self, id: str) -> None:
        id = self.id(id)
        boxes, is_whole = await self.read(lambda tx: run_graphs.of_run(tx, require_run(tx, id)))
        self.write(serializers.plain({"items": boxes, "next": None} | ({} if is_whole else {"partial": True})))


class OneTrigger(Api):
    async def _show(self, key: Key) -> None:
        self.write(await self.read(lambda tx: details.trigger(self.operator, tx, require(tx, key))))

    async def _show_if_there(self, key: Key) -> None:
        """A one-off that was due may have run and gone between the write and this read."""
        try:
            await self._show(key)
        except ChainsError:
            self.write({"name": key.name, "group": key.group})

    async def get(self, group: str, name: str) -> None:
        await self._show(self.key(group, name))

    async def put(self, group: str, name: str) -> None:
        key, body = self.key(group, name), self.fields()
        self.set_status(201 if await self.ask(lambda: editing.put(self.operator, key, body)) else 200)
        await self._show_if_there(key)

    async def patch(self, group: str, name: str) -> None:
        key, body = self.key(group, name), self.fields()
        await self.ask(lambda: editing.update(self.operator, key, body))
        await self._show_if_there(key)

    async def delete(self, group: str, name: str) -> None:
        key = self.key(group, name)
        await self.answer(lambda: actions.remove(self.operator, key))


class TriggerVerb(Verb):
    async def post(self, group: str, name: str, verb: str) -> None:
        key = self.key(group, name)
        if verb == "backfill":
            asked = requests.Backfill.of(self.arguments())
            await self.answer(lambda: actions.backfill(self.operator, key, asked))
        else:
            await self.act(actions.ON_A_TRIGGER[verb.removesuffix("_now")], key)


class TriggerNext(Api):
    async def get(self, group: str, name: str) -> None:
        key, count = self.key(group, name), requests.Upcoming.of(self.filters()).count
        slots = await self.read(lambda tx: details.upcoming(tx, require(tx, key), count))
        self.write({"items": [{"scheduled_at": serializers.moment(slot)} for slot in slots], "next": None})


class GroupVerb(Verb):
    async def post(self, group: str, verb: str) -> None:
        group = requests.OfGroup.of(self.parts(group=group)).group
        await self.act(actions.pause_group if verb == "pause" else actions.resume_group, group)


class OneEvent(Verb):
    async def post(self, name: str) -> None:
        await self.act(actions.emit, requests.Address.of(self.parts(name=name)).name)

    async def delete(self, name: str) -> None:
        name = requests.Address.of(self.parts(name=name)).name
        await self.answer(lambda: actions.forget(self.operator, name))


class OneJob(Api):
    async def get(self, id: str) -> None:
        id = self.id(id)
        self.write(await self.read(lambda tx: details.job(self.operator, tx, details.require_step(tx, id))))


class JobVerb(Verb):
    verbs: ClassVar[dict[str, Callable[..., Json]]] = {
        "cancel": actions.cancel,
        "retry": actions.retry,
        "start": lambda operator, id: actions.start(operator, Key(id)),
    }

    async def post(self, id: str, verb: str) -> None:
        await self.act(self.verbs[verb], self.id(id))


class OneRun(Api):
    async def get(self, id: str) -> None:
        id = self.id(id)
        self.write(await self.read(lambda tx: details.run(self.operator, tx, require_run(tx, id))))


class RunVerb(JobVerb):
    verbs: ClassVar[dict[str, Callable[..., Json]]] = {"cancel": actions.cancel_run, "retry": actions.retry_run}


class OneBatch(Api):
    async def get(self, id: str) -> None:
        id = self.id(id)
        self.write(serializers.batch(self.operator, await self.read(lambda tx: paging.require_batch(tx, id))))


class Graph(Api):
    async def get(self, group: str = "", name: str = "", id: str = "") -> None:
        if name or id:
            key = self.key(group, name) if name else Key(self.id(id))
            boxes = await self.read(lambda tx: graphs.around(tx, graphs.locate(tx, key), _BOXES, 20))
        else:
            boxes = await self.read(lambda tx: graphs.overview(tx, _BOXES))
        self.write({"items": boxes, "next": None})


class Doctor(Api):
    async def get(self) -> None:
        findings = await self.ask(lambda: list(doctor.examine(self.operator)))
        healthy = all(finding.status != doctor.PROBLEM for finding in findings)
        self.set_status(200 if healthy else 503)
        self.write({"healthy": healthy, "items": [asdict(finding) for finding in findings]})


class Unknown(Api):
    def prepare(self) -> None:
        super().prepare()
        raise HTTPError(404, "There is no such route.")


_TRIGGER = "triggers/(?P<group>[^/]+)/(?P<name>[^/]+)"
_JOB, _BATCH = "(?:jobs|firings)/(?P<id>[^/]+)", "batches/(?P<id>[^/]+)"
_RUN = "runs/(?P<id>[^/]+)"

ROUTES: list[tuple[Any, ...]] = [
    (f"/api/chains/{path}/?", handler)
    for path, handler in (
        ("(?P<listing>triggers)", Triggers),
        ("(?P<verb>pause|resume|retry)", Everything),
        ("overview", Overview),
        ("schedule", Preview),
        ("(?P<listing>audit|history|runs|misfires|batches|running|nodes|limits|events)", Listing),
        ("events/(?P<name>[^/]+)", OneEvent),
        (_TRIGGER, OneTrigger),
        (f"{_TRIGGER}/(?P<verb>pause|resume|fire|fire_now|backfill|cancel_backfill|reset|remove|start)", TriggerVerb),
        (f"{_TRIGGER}/next", TriggerNext),
        (f"{_TRIGGER}/graph", Graph),
        ("groups/(?P<group>[^/]+)/(?P<verb>pause|resume)", GroupVerb),
        (_JOB, OneJob),
        (f"{_JOB}/(?P<verb>cancel|retry|start)", JobVerb),
        (f"{_JOB}/graph", Graph),
        (_RUN, OneRun),
        (f"{_RUN}/graph", RunGraph),
        (f"{_RUN}/(?P<listing>steps)", Listing),
        (f"{_RUN}/(?P<verb>cancel|retry)", RunVerb),
        (_BATCH, OneBatch),
        (f"{_BATCH}/(?P<listing>members)", Listing),
        (f"{_BATCH}/(?P<verb>cancel|retry)", JobVerb),
        (f"{_BATCH}/graph", Graph),
        ("graph", Graph),
        ("doctor", Doctor),
        (".*", Unknown),
    )
]
