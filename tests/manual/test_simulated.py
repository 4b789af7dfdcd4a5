"""The blocks that need no process of their own. Each runs as it is printed, in a Simulation."""

import doctest
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from celery_chains import Cron, Every, Key, Trigger, current, preview
from tests.manual.pages import blocks, runs
from tests.support.simulated import T0, at
from tests.support.terminal import Terminal


def fails_once_for(failing):
    """A task's body, which returns 14 but for the first time that it is given one of these."""
    left = set(failing)

    def body(_task, *args):
        if args[-1] in left:
            left.remove(args[-1])
            raise OSError("no answer")
        return 14

    return body


@runs("README.md", "run.retry()")
def test_a_pipeline_is_mended_by_one_retry(page, code):
    fetch, add_up = page.task("fetch", fails_once_for([1])), page.task("add_up", lambda _, counts: sum(counts))
    job = page.run(code, fetch=fetch, add_up=add_up)["job"]
    page.sim.advance()
    assert sorted(run.args for run in page.of("fetch")) == [(0,), (1,), (1,), (2,)]
    assert job.wait(timeout=1).result == 42


@runs("docs/triggers.md", "eu-report")
def test_a_declared_trigger_and_a_stored_one(page, code):
    page.run(code)
    page.sim.advance(timedelta(days=1))
    assert page.started() == [("page.report", "us", 2 * 3600), ("page.report", "eu", 14 * 3600)]
    assert page.chains.get("eu-report").options == {"queue": "slow"}


@runs("docs/schedules.md", ">>>")
def test_the_preview_prints_what_the_page_shows(code):
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, {}, "preview", None, 0))
    assert result.attempted and not result.failed


@runs("docs/schedules.md", "BYSETPOS")
def test_the_recurrence_rules(page, code):
    month_end, fortnightly = (eval(line, page.module) for line in code.splitlines())
    assert preview(month_end, datetime(2030, 3, 1, tzinfo=UTC), 1) == [datetime(2030, 3, 29, 18, tzinfo=UTC)]
    slots = preview(fortnightly, datetime(2030, 1, 1, tzinfo=UTC), 20)
    assert (len(slots), slots[1]) == (10, datetime(2030, 1, 21, 8, tzinfo=UTC))


@runs("docs/schedules.md", "set_calendar")
def test_a_stored_calendar(page, code):
    page.run(code, "sync")
    page.sim.advance(timedelta(hours=7))
    assert (page.starts("sync")[-1], page.chains.get("sync").next_fire_at) == (6 * 3600 - 600, at(20 * 3600))


@runs("docs/schedule-files.md", "<job-scheduling-data", '"Schedule"')
def test_the_two_formats_say_the_same(page, code, tmp_path):
    xml, text = code
    page.task("shop.import_orders", raises=OSError()), page.task("shop.page_ops")
    path = tmp_path / "jobs"
    path.write_text(xml)
    stored = page.chains.load(path).stored
    path.write_text(text)
    assert page.chains.load(path).unchanged == stored
    page.sim.advance(timedelta(days=2))
    assert page.names == ["shop.import_orders", "shop.page_ops", "shop.import_orders"]


@runs("docs/overlap-and-misfires.md", "@scheduled", "chains.misfires")
def test_an_outage_is_one_record(page, code, capsys):
    declaration, listing = code
    page.run(declaration)
    page.sim.outage(3600)
    page.sim.advance()
    page.run(listing)
    assert capsys.readouterr().out == f"missed {at(10)} 360\n1 0 359\n"


@pytest.mark.parametrize("policy", ["allow_all", "skip", "buffer_one", "buffer_all", "cancel_previous"])
def test_the_timelines_draw_what_happens(page, policy):
    (drawing,) = (block.text for block in blocks("docs/overlap-and-misfires.md") if block.language == "text")
    rows = re.search(rf"^{policy} .*\n(?: .*\n)*", drawing, re.MULTILINE)[0].splitlines()
    zero = drawing.index("10") - 10  # a column is a second
    bars = [(int(bar[1]), bar.start() - zero) for row in rows for bar in re.finditer(r"\[(\d+)", row)]
    page.sim.takes(task := page.task("sync", lambda _: current().cancelled), 25)
    page.chains.schedule(Trigger("sync", task, schedule=Every(10), overlap=policy))
    page.sim.advance(bars[-1][1])
    assert list(zip(page.slots("sync"), page.starts("sync"), strict=True)) == bars


@runs("docs/continuations.md", "@continues_after")
def test_links(page, code, capsys):
    page.run(code, import_orders=(parent := page.task("import_orders", fails_once_for(["bad"]))))
    parent.delay("good"), parent.delay("bad")
    page.sim.advance()
    assert [record.args[0] for record in page.chains.history(task="page.reconcile", outcome="succeeded")] == [14]
    assert capsys.readouterr().out == "import_orders ended as failed: OSError: no answer\n"


@runs("docs/continuations.md", 'after="migrate"')
def test_continuations(page, code):
    page.run(code, "import_orders", "reconcile", "clean_up", "migrate", "verify", saturday=at(5 * 86_400))
    page.sim.advance(5 * 86_400 + 3600)
    assert page.names[:3] == ["import_orders", "reconcile", "clean_up"]
    assert page.of("reconcile")[0].args == ("import_orders",)
    assert page.starts("verify") == [5 * 86_400, 5 * 86_400 + 3600]


@runs("docs/continuations.md", "@chains.veto")
def test_a_veto(page, code):
    page.run(code, closed=lambda: True)
    vetoed = page.chains.enqueue(page.task("shop.ship")).wait(timeout=1)
    assert (vetoed.outcome, vetoed.reason) == ("vetoed", "the warehouse is closed")
    assert page.chains.enqueue(page.ok).wait(timeout=1).outcome == "succeeded"


@runs("docs/pipelines.md", '"nightly"')
def test_a_bad_night_pages_and_a_good_one_emails(page, code, capsys):
    fetch = page.task("fetch", fails_once_for(["stock"]))
    aggregate = page.task("aggregate", lambda _, counts: sum(counts))
    page.run(code, "orders", "stock", "email", fetch=fetch, aggregate=aggregate, pages=list)
    page.sim.advance(timedelta(days=2))
    assert [run.outcome for run in page.chains.runs(trigger=Key("nightly", "acme"))] == ["succeeded", "failed"]
    assert capsys.readouterr().out.startswith("fetch OSError: no answer Traceback")
    assert [run.args for run in page.of("email")] == [(28,)]


@runs("docs/pipelines.md", "after=[")
def test_a_join(page, code):
    page.run(code, "load_prices", "load_stock", "compare")["report"].wait(timeout=1)
    assert [run.args for run in page.of("compare")] == [(["load_prices", "load_stock"],)]


@runs("docs/pipelines.md", "get_run")
def test_a_run_is_found_by_any_step(page, code, capsys):
    page.run(code, job=page.chains.enqueue(page.ok).then(page.bad))
    assert re.match(r"failed .*total=2, pending=0, succeeded=1, failed=1.*disk full", capsys.readouterr().out)


@runs("docs/events.md", "wait_for")
def test_an_approval_with_a_timeout(page, code):
    names = page.run(code)
    names["ask"](1), names["ask"](2)
    page.sim.advance(60)
    names["on_approval"](1, "finance")
    page.sim.advance(timedelta(days=3))
    assert page.started() == [("page.refund", 1, 60), ("page.escalate", 2, 2 * 86_400)]
    assert next(page.chains.history(task="page.refund", outcome="succeeded")).result == "Refunded 1, as finance said."


@runs("docs/jobs.md", "hold=True")
def test_a_held_tree_passes_its_payload_down(page, code):
    page.run(code, "refund", "notify")
    page.sim.advance()
    assert [run.context.payload for run in page.runs] == [{"order": 7}, {"order": 7, "channel": "email"}]


@runs("docs/jobs.md", "debounce")
def test_reindexing_after_the_last_edit(page, code):
    on_edit = page.run(code)["on_edit"]
    for document in (1, 1, 2, 1):
        on_edit(document)
        page.sim.advance(10)
    page.sim.advance(100)
    assert page.started() == [("page.reindex", 2, 50), ("page.reindex", 1, 60)]


@runs("docs/jobs.md", "remind")
def test_a_reminder_that_can_be_cancelled_by_name(page, code):
    names = page.run(code)
    for cart in (1, 1, 2):
        names["on_cart_left"](cart)
    names["on_checkout"](2), names["on_checkout"](3)
    page.sim.advance(timedelta(days=3))
    assert page.started() == [("page.remind", 1, 86_400)]


@runs("docs/batches.md", "thumbnails")
@pytest.mark.parametrize("failing", [[], [2]])
def test_a_batch(page, code, failing, capsys):
    page.run(code, "publish", "audit", resize=page.task("resize", fails_once_for(failing)))
    page.sim.advance(60)
    assert (page.starts("resize"), page.starts("audit")) == ([0, 60], [60])
    assert [run.args for run in page.of("publish")] == ([] if failing else [([14, 14],)])
    assert ("failed OSError: no answer None" in capsys.readouterr().out) == bool(failing)


@runs("docs/transactions.md", "Session.begin")
def test_a_batch_commits_with_the_order(page, code, store):
    @orm.registry().mapped
    class Order:
        __tablename__ = "orders"
        id = sa.Column(sa.Integer, primary_key=True)

    engine = sa.create_engine(store.url, poolclass=sa.NullPool)
    Order.__table__.create(engine)
    sessions = orm.sessionmaker(engine)
    with pytest.raises(NameError, match="report"):  # the block's last line, after the batch was stored
        page.run(code, "send", Session=sessions, order=Order(), addresses=["lost"])
    page.run(code, "report", order=Order(), addresses=["ada", "bob"])
    page.sim.advance()
    assert page.started() == [("send", "ada", 0), ("send", "bob", 0), ("report", 0)]
    with sessions() as session:
        assert session.query(Order).count() == 1


@runs("docs/limits.md", "Limit(")
def test_a_rate_limit_for_each_tenant(page, code):
    page.run(code)
    page.sim.advance(60)
    assert [start for *_, start in page.started()] == [n / 10 for n in range(101)]


@runs("docs/repairing.md", "retry_all")
def test_each_way_to_retry_reaches_further(page, code):
    fetch = page.task("fetch", fails_once_for([1, 2, 3]))
    job = page.chains.batch([fetch.s(1), fetch.s(2)]).jobs[0]
    page.chains.enqueue(fetch.s(3))
    page.sim.advance()
    for number, line in enumerate(code.splitlines(), 1):
        page.runs.clear()
        page.run(line, job=job, fetch=fetch)
        page.sim.advance()
        assert [run.args for run in page.runs] == [(number,)]


@runs("docs/guarantees.md", "include_queued")
def test_dropping_queued_work(page, code):
    mail = page.task("shop.send_mail", lambda task: task.retry(countdown=60))
    other = page.task("shop.other", lambda task: task.request.retries or task.retry(countdown=60))
    jobs = [page.chains.enqueue(task) for task in (mail, other)]
    page.sim.advance()
    page.run(code)
    assert [job.wait(timeout=100).outcome for job in jobs] == ["cancelled", "succeeded"]


@runs("docs/testing.md", "Simulation")
def test_the_page_on_testing(code):
    module = {"__name__": "page_on_testing"}
    private = code.replace('"shop"', '"shop", set_as_current=False').replace("@app.task", "@app.task(shared=False)")
    exec(private, module)
    module["test_a_slow_sync_does_not_pile_up"]()


def typed(page, lines, exit_code=0):
    """What each `celery -A shop chains` line prints."""
    return [Terminal(page.app)(*shlex.split(line, comments=True)[4:], code=exit_code) for line in lines.splitlines()]


@runs("docs/command-line.md", "overview", "--only")
def test_the_command_line(page, code):
    looking, probe = code
    page.chains.schedule(Trigger("nightly-import", page.bad, schedule=Cron("0 2 * * *"), start_at=at(22 * 86_400)))
    page.sim.advance(datetime(2030, 2, 1, 3, tzinfo=UTC) - T0)
    overview, show, retry = typed(page, looking)
    assert "disk full" in overview and "disk full" in show
    assert re.search(r"\b2 ", retry) and page.outcomes() == ["failed"] * 3
    assert "schedulers" in typed(page, probe, exit_code=1)[0]


@runs("docs/troubleshooting.md", "doctor")
def test_where_troubleshooting_starts(page, code):
    page.chains.schedule(Trigger("NAME", page.ok, schedule=Every(60)))
    page.chains.pause("NAME")
    doctor, show = code.splitlines()
    assert "Start a scheduler" in typed(page, doctor, exit_code=1)[0]
    assert "Resume it" in typed(page, show)[0]
