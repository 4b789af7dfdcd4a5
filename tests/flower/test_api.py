from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from celery_chains import Cron, Key, Trigger
from celery_chains.operations.requests import cursor_at
from tests.support.flower import BASIC_AUTH, LOGIN, ODD, Flower, new_project
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def project():
    with new_project() as made:
        yield made


@pytest.fixture(scope="module")
def flower(project):
    return Flower(project, BASIC_AUTH, login=LOGIN)


@pytest.fixture
def chains(project):
    return project.module.chains


def test_the_life_of_a_trigger(flower, chains):
    path, key = "triggers/life/report", Key("report", "life")
    body = {"task": "shop.ok", "args": ["db://me:hunter2@h"], "options": {"queue": "slow"}, "schedule": "0 * * * *"}
    made = flower.api("PUT", path, body, 201)
    assert (made["state"], made["args"], len(made["upcoming"])) == ("normal", ["db://me:***@h"], 5)
    assert flower.api("PUT", path, body | {"schedule": made["schedule"], "jitter": 5})["jitter"] == 5
    assert flower.api("PATCH", path, {"overlap": "BufferAll", "kwargs": {"a": 1}})["overlap"] == "buffer_all"
    stored = chains.get(key)
    assert (stored.args, stored.kwargs, stored.options) == (body["args"], {"a": 1}, body["options"])
    assert (stored.schedule, stored.jitter) == (Cron("0 * * * *", tz="UTC"), timedelta(seconds=5))
    assert len(flower.api("GET", f"{path}/next", count=7)["items"]) == 7

    for target in (path, "groups/life"):
        assert [flower.api("POST", f"{target}/pause")["changed"] for _ in range(2)] == [True, False]
        assert chains.get(key).state == "paused"
        flower.api("POST", f"{target}/resume")
        assert chains.get(key).state == "normal"

    id = flower.api("POST", f"{path}/fire")["id"]
    assert id in [each["id"] for each in flower.api("GET", "running", include_queued=True)["items"]]
    assert flower.api("GET", f"jobs/{id}")["status"] == "queued"
    flower.api("POST", f"firings/{id}/cancel", {"terminate": True})
    assert flower.api("GET", "history", trigger="report", group="life")["items"][0]["outcome"] == "cancelled"
    assert chains.get(chains.get_job(flower.api("POST", f"jobs/{id}/retry")["id"])).args == body["args"]
    period = {"start": "2020-01-01T00:00Z", "end": "2020-01-01T02:00Z"}
    assert flower.api("POST", f"{path}/backfill", period)["count"] == 3
    assert flower.api("DELETE", path)["changed"]
    assert "life/report" in flower.api("DELETE", path, status=404)["error"]


def test_continuations_held_jobs_and_batches(flower, chains):
    job, batch = chains.enqueue("shop.ok", hold=True), chains.batch(["shop.ok"] * 3)
    for kind, parent in (("job", job), ("batch", batch)):
        body = {"task": "shop.ok", "after": parent.id, "after_kind": kind, "on": "OnFailure|OnVeto"}
        child = flower.api("PUT", f"triggers/below/{kind}", body, 201)
        assert (child["state"], child["after"], child["on"]) == ("awaiting", parent.id, "failure|veto")
    assert "awaiting" in flower.api("POST", "triggers/below/job/fire", status=409)["error"]
    assert [box["status"] for box in flower.api("GET", f"jobs/{job.id}/graph")["items"]] == ["held", "awaiting"]
    assert flower.api("POST", f"jobs/{job.id}/start")["changed"]
    assert chains.get(job).state == "normal"
    first = flower.api("GET", f"batches/{batch.id}/members", limit=2)
    rest = flower.api("GET", f"batches/{batch.id}/members", limit=2, cursor=first["next"])
    assert [each["id"] for each in first["items"] + rest["items"]] == [member.id for member in batch.jobs]
    flower.api("POST", f"batches/{batch.id}/cancel")
    assert flower.api("GET", f"batches/{batch.id}")["outcome"] == "failed"
    assert Key("batch", "below") in [firing.trigger for firing in chains.running(include_queued=True)]


def test_cursors_walk_each_listing_once(flower, chains):
    chains.schedule(*(Trigger(f"t{n}", "shop.ok", group="paged", schedule=3600) for n in range(6)))
    batches = [chains.batch(["shop.ok"] * 5) for _ in range(3)]
    chains.cancel(batches[0])

    def walk(listing, **filters):
        page = flower.api("GET", listing, limit=2, **filters)
        assert 0 < len(page["items"]) <= 2
        rest = walk(listing, **filters | {"cursor": page["next"]}) if page["next"] else []
        return [item["id"] for item in page["items"]] + rest

    assert walk("triggers", group="paged") == [each.id for each in chains.triggers(group="paged")]
    assert walk("history", batch=batches[0].id) == [each.id for each in chains.history(batch=batches[0])]
    assert walk("batches") == [each.id for each in chains.batches()]


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("GET", "triggers?state=asleep", None, "state"),
        ("GET", "triggers?stat=paused", None, "stat"),
        ("GET", "triggers?limit=1001", None, "limit"),
        ("GET", "triggers?task=a%00", None, "task"),
        ("GET", "triggers?cursor=nonsense", None, "cursor"),
        ("GET", f"history?cursor={cursor_at('a', 'b')}", None, "cursor"),
        ("GET", f"history?cursor={cursor_at(10**30)}", None, "cursor"),
        ("GET", "history?outcome=fine", None, "outcome"),
        ("GET", f"triggers/default/{'x' * 256}", None, "name"),
        ("PUT", "triggers/bad/t", [], "body"),
        ("PUT", "triggers/bad/t", {}, "task"),
        *(
            ("PUT", "triggers/bad/t", {"task": "shop.ok", field: value}, field)
            for field, value in (
                ("schedule", "61 * * * *"),
                ("schedule", {"kind": "cron", "minute": 1}),
                ("schedule", [1]),
                ("start_at", "2030-01-01T00:00"),
                ("start_at", 5),
                ("overlap", "never"),
                ("on", 3),
                ("jitter", -1),
                ("args", "text"),
                ("args", ["db://me:***@h"]),
                ("calendar", {"holidays": 1}),
                ("after", "nobody"),
                ("name", "other"),
                ("colour", "red"),
                ("options", {"countdown": "x"}),
                ("options", {"args": [1]}),
                ("task", {"task": "shop.ok", "options": {"expires": "soon"}}),
            )
        ),
        ("POST", "triggers/bad/t/backfill", {"start": "2020-01-02T00:00Z"}, "end"),
        ("POST", "triggers/bad/t/backfill", {"start": "2020-01-02T00:00Z", "end": "2020-01-01T00:00Z"}, "end"),
        ("POST", "triggers/bad/t/backfill", {"start": "2020-01-02T00:00Z", "end": "2999-01-01T00:00Z"}, "end"),
        ("POST", "triggers/bad/t/backfill", {"start": "1960-01-02T00:00Z", "end": "2020-01-01T00:00Z"}, "start"),
        ("POST", "events/bad", {"payload": {"text": "x" * 2**20}}, "payload"),
        ("POST", "runs/x/retry", {"terminate": True}, "terminate"),
        ("POST", "jobs/x/cancel", {"terminate": "perhaps"}, "terminate"),
    ],
)
def test_bad_input_is_refused_naming_the_field(flower, chains, method, path, body, field):
    assert flower.api(method, path, body, 400)["field"] == field
    assert list(chains.triggers(group="bad")) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"after": "nobody"},
        {"on": "failure"},
        {"calendar": "unknown"},
        {"options": {"task_id": "mine"}},
        {"schedule": 60, "wait_for": "paid"},
        {"schedule": 60, "end_at": "2020-01-01T00:00Z"},
        {"schedule": 60, "options": {"countdown": "x"}},
    ],
)
def test_post_refuses_a_bad_trigger_as_put_does(flower, chains, fields):
    body = {"name": "t", "group": "bad", "task": "shop.ok", **fields}
    assert flower.api("POST", "triggers", body, 400) == flower.api("PUT", "triggers/bad/t", body, 400)
    assert list(chains.triggers(group="bad")) == []


@pytest.mark.parametrize(("sent", "stored"), [("false", False), (0, False), ("true", True), ("books", "books")])
def test_exclusive_is_a_flag_however_it_is_spelled_or_else_a_name(flower, chains, sent, stored):
    body = {"task": "shop.ok", "schedule": 3600, "exclusive": sent}
    assert flower.api("PUT", "triggers/flags/t", body, 201)["exclusive"] == stored
    flower.api("DELETE", "triggers/flags/t")


def test_a_body_that_is_no_json_or_too_large(flower):
    for body, status in ((b"{", 400), (b"\xff", 400), (b"[" * 100_000, 400), (b" " * 5_000_000, 413)):
        assert flower.request("PUT", "/api/chains/triggers/bad/t", data=body).status_code == status


@pytest.mark.parametrize("name", [ODD, "..", "-", " spaced ", "a+b"])
def test_any_name_can_be_addressed(flower, chains, name):
    chains.schedule(Trigger(name, "shop.ok", group=name, schedule=3600))
    assert flower.api("POST", "triggers/-/-/pause", name=name, group=name)["changed"]
    if name != "..":
        assert flower.api("GET", f"triggers/{quote(name, safe='')}/{quote(name, safe='')}")["state"] == "paused"
    assert [each["name"] for each in flower.api("GET", "triggers", group=name)["items"]] == [name]


def test_metrics_join_flowers_own_and_doctor_fails_with_no_scheduler(flower, chains):
    def cancelled():
        return next(line for line in flower.get("/metrics").text.splitlines() if 'total{outcome="cancelled"}' in line)

    wait_until(lambda: "chains_store_up 1.0" in flower.get("/metrics").text)
    before = cancelled()
    chains.enqueue("shop.ok", at=datetime.now(UTC) + timedelta(days=1)).cancel()
    wait_until(lambda: cancelled() != before)
    assert "flower_worker_online" in flower.get("/metrics").text
    found = flower.api("GET", "doctor", status=503)
    assert {"check": "schedulers", "status": "problem"}.items() <= found["items"][3].items()


def test_a_canvas_as_a_triggers_task_and_its_run(flower, chains):
    step = {"task": "shop.ok", "args": [1]}
    canvas = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": [step, step]}}
    assert flower.api("PUT", "triggers/canvas/two", {"task": canvas, "schedule": 3600}, 201)["task"] == "celery.group"
    id = flower.api("POST", "triggers/canvas/two/fire")["id"]
    assert [run["id"] for run in flower.api("GET", "runs", trigger="two", group="canvas")["items"]] == [id]
    steps = flower.api("GET", f"runs/{id}/steps")["items"]
    assert flower.api("GET", f"runs/{steps[1]['id']}")["progress"]["pending"] == len(steps) == 2
    assert flower.api("POST", f"runs/{id}/cancel")["changed"] and chains.get_run(id).outcome == "cancelled"
    assert flower.api("POST", f"runs/{id}/retry")["count"] == 0
    for bad in (
        {"options": [1]},
        {"args": "abc"},
        {"kwargs": [1]},
        {"options": {"link": 5}},
        {"task": None},
        {"task": "celery.chain"},
    ):
        flower.api("PUT", "triggers/canvas/bad", {"task": step | bad}, 400)
    flower.api("PUT", "triggers/canvas/bad", step | {"options": {"link_error": [step | {"args": "(hidden)"}]}}, 400)
    flower.api("POST", "retry", {"outcome": "succeeded"}, 400), flower.api("POST", "retry", {"trigger": "typo"}, 404)


def test_limits_and_events(flower, chains):
    limit = {"key": "api:{tenant}", "concurrent": 2, "rate": [5, 60]}
    body = {"task": "shop.ok", "kwargs": {"tenant": "a"}, "limits": limit, "wait_for": "paid/7", "timeout": 60}
    made = flower.api("PUT", "triggers/limits/one", body, 201)
    assert (made["limits"], made["state"], made["timeout"]) == ([limit], "awaiting", 60)
    assert flower.api("PATCH", "triggers/limits/one", {"limits": limit | {"rate": "x"}}, 400)["field"] == "limits"
    assert flower.api("GET", "events")["items"] == [{"name": "paid/7", "waiting": 1}]
    emitted = [flower.api("POST", "events/paid%2F7", {"payload": {"n": n}})["changed"] for n in (1, 2)]
    assert (emitted, chains.get(Key("one", "limits")).payload) == ([True, False], {"n": 1})
    assert flower.api("DELETE", "events/paid%2F7")["changed"]
    chains.fire_now(chains.enqueue("shop.ok", exclusive="ledger"))
    (name,) = flower.api("GET", "limits")["items"]
    assert name == {"key": "ledger", "concurrent": 1, "rate": None, "running": 1, "waiting": 0, "exclusive": True}
    wait_until(lambda: "chains_limit_running 1.0" in flower.get("/metrics").text)


def test_filters_take_names_as_people_type_them(flower, chains):
    for group in ("north", "south"):
        chains.schedule(*(Trigger(name, "shop.ok", group=group, schedule=3600) for name in ("both", f"in-{group}")))
        for name in ("both", f"in-{group}"):
            chains.cancel(chains.fire_now(Key(name, group)))

    def found(listing, **filters):
        return [(item["group"], item["trigger"]) for item in flower.api("GET", listing, **filters)["items"]]

    for listing in ("history", "runs"):
        assert (
            found(listing, trigger=" in-north ") == found(listing, trigger="north/in-north") == [("north", "in-north")]
        )
        assert found(listing, group="south") == [("south", "in-south"), ("south", "both")]
    assert "north, south" in flower.api("GET", "history", status=400, trigger="both")["error"]
    page = flower.get("/chains/history?trigger=both").text
    assert "north, south" in page and 'value="both"' in page
    batch = chains.batch(["shop.ok"], name="by name")
    batch.cancel()
    assert len(found("history", batch="by name")) == len(found("history", batch=batch.id[-8:])) == 1


def test_the_audit_trail_has_each_change_and_nothing_that_changed_nothing(flower, chains):
    path = "triggers/audited/one"
    flower.api("PUT", path, {"task": "shop.ok", "args": ["private"], "schedule": 3600}, 201)
    flower.api("PATCH", path, {"args": ["private too"], "version": "stale"}, 409)
    flower.api("PATCH", path, {"args": ["private too"], "version": flower.api("GET", path)["version"]})
    flower.api("POST", f"{path}/pause", {"reason": "a deploy"}), flower.api("POST", f"{path}/pause")
    period = {"start": "2020-01-01 00:00:00 UTC", "end": "2020-01-01 02:00:00 UTC"}
    assert flower.api("POST", f"{path}/backfill", period | {"dry_run": True})["count"] in (2, 3)
    items = flower.api("GET", "audit", who="ops", limit=3)["items"]
    assert [(each["via"], each["action"], each["subject"], each["detail"]) for each in items] == [
        ("api", "pause", "audited/one", "a deploy"),
        ("api", "change", "audited/one", "args"),
        ("api", "create", "audited/one", ""),
    ]
