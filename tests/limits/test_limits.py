"""Limits on concurrency and rate, on a clock that is moved by hand."""

from datetime import timedelta

import pytest
from celery import chord, group

from beatstore.model import SECOND
from celery_chains import InvalidTrigger, Limit, LimitInfo, Trigger, continues_after
from celery_chains.node.upkeep import Upkeep
from tests.support.simulated import T0

ONE = Limit("one", concurrent=1)
only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def api(shop, **options):
    """A task with named arguments, which notes them with its start."""
    starts = []

    @shop.app.task(name="api", shared=False, lazy=False, **options)
    def call(tenant, page=0):
        starts.append((tenant, page, (shop.sim.now - T0).total_seconds()))
        return tenant

    return call, starts


def in_use(chains):
    return [(each.key, each.running, each.waiting) for each in chains.limits()]


def test_each_key_has_its_own_places_and_what_waits_is_blocked(shop, cli):
    call, starts = api(shop, limits=Limit("api:{tenant}", concurrent=2))
    sim, chains = shop.start()
    sim.takes(call, 100)
    jobs = [chains.enqueue(call.s("a", page)) for page in range(5)]
    chains.enqueue(call.s(tenant="b"))
    sim.advance(1)
    assert chains.limits() == [LimitInfo("api:a", 2, None, 2, 3, False), LimitInfo("api:b", 2, None, 1, 0, False)]
    assert [chains.get(job).state for job in jobs] == ["complete"] * 2 + ["blocked"] * 3
    assert [info.id for info in chains.triggers(state="blocked")] == [job.id for job in jobs[2:]]
    assert len(list(chains.triggers(state="complete"))) == 3
    why = cli("show", jobs[4].id)
    assert "blocked by the limit api:a: 2 at once" in why and jobs[0].id in why and jobs[1].id in why
    assert cli("limits").split("api:a")[1].split()[:3] == ["2", "2", "3"]
    sim.outage(1000)  # a freed place needs no scheduler
    assert starts == [("a", 0, 0), ("a", 1, 0), ("b", 0, 0), ("a", 2, 100), ("a", 3, 100), ("a", 4, 200)]
    sim.advance()
    assert shop.misfires() == chains.limits() == []
    assert [shop.sql(f"SELECT COUNT(*) FROM {{{table}}}")[0][0] for table in ("limits", "waiting_lines")] == [0, 0]


def test_the_line_goes_by_priority_and_then_age_also_across_combinations(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    other = Limit("other", concurrent=9)
    for name, priority, limits in [("first", 5, ONE), ("old", 5, [ONE, other]), ("young", 5, ONE), ("urgent", 9, ONE)]:
        chains.enqueue(shop.ok.s(name), limits=limits, fire_priority=priority)
        sim.advance(1)
    sim.advance(100)
    assert [run.args[0] for run in shop.runs] == ["first", "urgent", "old", "young"]


def test_several_limits_are_taken_together_or_not_at_all(shop):
    slow = shop.task("slow")
    sim, chains = shop.start()
    a, b = Limit("a", concurrent=1), Limit("b", concurrent=1)
    sim.takes(slow, 100), sim.takes(shop.ok, 10)
    chains.enqueue(slow, limits=a)
    chains.enqueue(shop.ok.s("both"), limits=[b, a])
    chains.enqueue(shop.ok.s("b"), limits=b, delay=95)
    sim.advance(1)
    assert in_use(chains) == [("a", 1, 1), ("b", 0, 1)]
    sim.advance(200)
    assert ([run.args[0] for run in shop.of("ok")], shop.starts()) == (["b", "both"], [95, 105])


@pytest.mark.parametrize(
    "how", ["fails", "retries", "is lost", "is recovered", "is cancelled", "is vetoed", "replaces"]
)
def test_a_place_is_given_back_however_the_attempt_ends(shop, how):
    def act(task):
        if how == "retries" and not task.request.retries:
            raise task.retry(countdown=50)
        if how == "replaces":
            return task.replace(group(shop.task("inner").s()))
        return 1 / (how != "fails")

    first = shop.task("first", act)
    sim, chains = shop.start()
    chains.veto(lambda context: how == "is vetoed" and context.task == "first")
    sim.takes(first, 10)
    if how in ("is lost", "is recovered"):
        sim.lose_next(first)
    job = chains.enqueue(first, limits=ONE, recover=how == "is recovered")
    chains.enqueue(shop.ok, limits=ONE)
    sim.advance(5)
    if how == "is cancelled":
        job.cancel(terminate=True)
    sim.advance(10)
    assert shop.starts() == [{"is lost": 0, "is vetoed": 0, "is cancelled": 5}.get(how, 10)]
    sim.advance(100)
    assert job.wait().outcome and chains.limits() == []


def test_cancelling_one_that_waits_or_was_sent_passes_its_turn_on(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    jobs = chains.batch([shop.ok.s(n) for n in range(5)], limits=ONE).jobs
    sim._poller.step()  # no worker has had a turn yet
    assert {each.id for each in chains.running(include_queued=True) if each.state == "sent"} == {jobs[0].id}
    jobs[0].cancel()
    sim.advance(1)
    jobs[2].cancel()
    assert in_use(chains) == [("one", 1, 2)]
    sim.advance(100)
    assert ([run.args[0] for run in shop.runs], shop.starts()) == ([1, 3, 4], [0, 10, 20])


def test_a_freed_place_is_taken_in_the_transaction_that_frees_it(shop, monkeypatch):
    sim, chains = shop.start()
    dispatcher, handed_on = sim._worker.dispatcher, {}
    usual = dispatcher.record

    def record(report, claimed):
        counted, tx = usual(report, claimed)
        handed_on[report.id] = [firing.id for firing in tx.outgoing]
        return counted, tx

    monkeypatch.setattr(dispatcher, "record", record)
    first, second, third = (chains.enqueue(shop.ok, limits=ONE).id for _ in range(3))
    sim.advance()
    assert handed_on == {first: [second], second: [third], third: []}


def test_a_place_is_given_back_by_an_attempt_that_never_starts(shop, monkeypatch):
    first = shop.task("first")
    sim, chains = shop.start()
    for how in ("expires at a worker", "expires in the store", "is refused", "cannot be sent"):
        shop.runs.clear()
        job = chains.enqueue("unknown" if how == "is refused" else first.s().set(expires=5), limits=ONE)
        chains.enqueue(shop.ok, limits=ONE)
        if how == "cannot be sent":
            monkeypatch.setattr(first, "apply_async", lambda *args, **options: 1 / 0)
        sim._poller.step()
        if how.startswith("expires"):
            assert in_use(chains) == [("one", 1, 1)], how
            sim._now += 10 * SECOND
        if how == "expires in the store":
            sim._producer.waiting.clear()
            list(Upkeep(sim._beat).expire())
        sim.advance()
        assert (shop.names, chains.limits()) == (["ok"], []), how
        assert job.wait().outcome == ("cancelled" if how.startswith("expires") else "not_executed"), how


def test_a_job_that_its_worker_puts_back_for_a_limit_keeps_its_time_to_expire(shop):
    limited = shop.task("limited")
    sim, chains = shop.start()
    sim.takes(limited, 600)
    first, second = (chains.enqueue(limited.s().set(expires=60)) for _ in range(2))
    limited.limits = ONE  # which only the worker knows of
    sim.advance(1200)
    assert (first.wait(0).outcome, second.wait(0).reason) == ("succeeded", "It expired before it started.")


def test_no_timer_takes_a_place_from_a_live_attempt(shop):
    slow = shop.task("slow")
    sim, chains = shop.start()
    sim.takes(slow, timedelta(days=45))
    chains.enqueue(slow.s().set(expires=60), limits=ONE), chains.enqueue(shop.ok, limits=ONE)
    for days in (1, 39):  # the second is longer than history is kept
        sim.advance(timedelta(days=days))
        for duty in Upkeep(sim._beat).duties:
            list(duty())
        sim.advance()
        assert (in_use(chains), shop.names) == ([("one", 1, 1)], ["slow"])
    sim.advance(timedelta(days=5))
    assert shop.starts() == [45 * 86_400]


def test_a_rate_spaces_starts_and_owes_nothing_for_idle_time(shop):
    sim, chains = shop.start()
    limit = Limit("slow", rate=(3, timedelta(minutes=1)))
    for _ in range(2):
        chains.batch([shop.ok.s()] * 3, limits=limit)
        sim.advance(1)
        assert chains.limits() == [LimitInfo("slow", None, (3, timedelta(minutes=1)), 0, 2, False)]
        sim.advance(999)
    assert shop.starts() == [0, 20, 40, 1000, 1020, 1040]


def test_a_rate_counts_starts_so_a_backlog_in_the_broker_is_no_burst(shop, monkeypatch):
    sim, chains = shop.start()
    chains.batch([shop.ok.s()] * 4, limits=Limit("slow", rate="6/m"))
    with monkeypatch.context() as stopped:  # no worker takes a message
        stopped.setattr(sim._producer, "next_request", lambda: None)
        for _ in range(4):
            sim._poller.step(), sim._poller.step()
            sim._now += 10_000_000
    assert [firing.state for firing in chains.running(include_queued=True)] == ["sent"] * 4
    sim.advance(100)
    assert shop.starts() == [40, 50, 60, 70]
    assert [record.attempts for record in chains.history()] == [1] * 4


def test_a_tasks_limit_holds_however_it_is_started(shop):
    call, starts = api(shop, limits=Limit("api:{tenant}", concurrent=1))
    source = shop.task("source", lambda task: "a")
    continues_after(source, pass_result=True, kwargs={"page": "link"})(call)
    sim, chains = shop.start()
    sim.takes(call, 10)
    call.delay("a", "plain")
    (call.s("a", "in Celery's chain") | call.s("next in it")).delay()
    both = chord([call.s("a", "in a header"), call.s("a", "in a header")])(shop.ok.s())
    chains.enqueue(source).then(call.s("result"), pass_result=True)
    chains.schedule(Trigger("t", call.s("a", "trigger")))
    sim.advance(200)
    assert [start for *_, start in starts] == [*range(0, 80, 10)]
    assert len({page for _, page, _ in starts}) == 7
    assert (shop.of("ok")[0].args, both.get(), chains.limits()) == ((["a", "a"],), "ok", [])


def test_a_worker_applies_a_limit_that_the_client_did_not_know_and_has_the_last_word_on_its_own(shop):
    call, starts = api(shop)
    sim, chains = shop.start()
    sim.takes(call, 10)
    chains.batch([call.s("a")] * 2)
    call.limits = ONE
    sim.advance(100)
    chains.batch([call.s("a")] * 3)
    call.limits = Limit("one", concurrent=3)
    sim.advance(100)
    assert [start for *_, start in starts] == [0, 10, 100, 100, 100]


def test_a_plain_run_that_the_store_cannot_keep_goes_back_to_the_broker(shop):
    call, starts = api(shop, limits=ONE)
    sim, _ = shop.start()
    sim.takes(call, 5)
    call.delay("small"), call.delay("large", "x" * 2**20)
    sim.advance(100)
    assert [(tenant, start) for tenant, _, start in starts] == [("small", 0), ("large", 6)]


@pytest.mark.parametrize("padding", [0, 2**20], ids=["in the store", "in the broker"])
def test_a_plain_run_that_waits_keeps_the_serializer_of_its_call(shop, padding):
    shop.app.conf.accept_content = ["json", "pickle"]
    look = shop.task("look", lambda task, table, _: table[1], limits=Limit("one", concurrent=1))
    sim, _ = shop.start()
    sim.takes(look, 5)
    for _ in range(2):
        look.apply_async([{1: (2, 3)}, "x" * padding], serializer="pickle")
    sim.advance(100)
    assert [run.args[0] for run in shop.of(look.name)] == [{1: (2, 3)}] * 2


def test_a_plain_run_that_reuses_an_id_is_checked_too(shop):
    call, starts = api(shop, limits=ONE)
    sim, chains = shop.start()
    sim.takes(call, 3)
    job = chains.enqueue(shop.ok)
    sim.advance()
    for id in ("same", "same", "other", job.id):
        call.apply_async(["a"], task_id=id)
    sim.advance(100)
    assert [start for *_, start in starts] == [0, 3, 6, 9]
    assert [record.retried_as for record in chains.history(task=shop.ok)] == [None]


def test_the_limit_of_a_canvas_or_a_replaced_task_applies_to_the_steps_that_fit(shop):
    call, starts = api(shop)
    fan = shop.task("fan", lambda task: task.replace(group(call.s("b", 1), call.s("b", 2))))
    sim, chains = shop.start()
    sim.takes(call, 10)
    steps = [call.s("a"), call.s("a"), shop.ok.s(), shop.ok.s(), fan.s()]
    chains.enqueue(group(steps), limits=Limit("api:{tenant}", concurrent=1))
    sim.advance(100)
    assert sorted(starts) == [("a", 0, 0), ("a", 0, 10), ("b", 1, 0), ("b", 2, 10)] and shop.starts() == [0, 0]


def test_the_newest_numbers_hold_and_lowering_one_lets_the_holders_finish(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    late = chains.enqueue(shop.ok, limits=Limit("k", concurrent=9), delay=5)
    sim.advance(1)
    chains.batch([shop.ok.s()] * 3, limits=Limit("k", concurrent=2))
    sim.advance(1)
    chains.enqueue(shop.ok, limits=Limit("k", concurrent=1))
    sim.advance(20)
    assert shop.starts() == [1, 1, 11, 21]
    chains.enqueue(shop.ok, limits=Limit("k", concurrent=5))
    assert (late.wait().outcome, shop.starts()[4:]) == ("succeeded", [22, 22])


def test_what_waits_counts_as_unfinished_and_a_retry_or_update_keeps_its_limits(shop):
    call, _ = api(shop)
    sim, chains = shop.start()
    sim.takes(call, 100)
    failed = chains.enqueue(shop.bad, limits=ONE)
    chains.enqueue(call.s("a"), limits=ONE)
    chains.schedule(Trigger("tick", shop.ok, schedule=30, overlap="skip", limits=ONE))
    chains.update("tick", task=shop.ok.s(1))
    sim.advance(95)
    assert (shop.misfires(), chains.get("tick").limits) == ([("overlap", 60, 1), ("overlap", 90, 1)], [ONE])
    again = chains.retry(failed)
    sim.advance(1)
    assert chains.get(again).state == "blocked"


@pytest.mark.parametrize("store", ["postgres", "mariadb"], indirect=True)
def test_a_key_that_a_transaction_holds_delays_no_other(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    chains.enqueue(shop.ok.s("first"), limits=Limit("held", concurrent=5))
    sim.advance()
    with chains._runtime.database.connect(may_idle=True) as holder:
        holder.rows("SELECT 1 FROM {limits} {lock}")
        chains.enqueue(shop.ok.s("held"), limits=Limit("held", concurrent=5))
        chains.enqueue(shop.ok.s("free"), limits=ONE)
        sim.advance()
        assert [run.args[0] for run in shop.runs] == ["first", "free"]
    sim.advance(1)
    assert shop.runs[-1].args == ("held",)


@only_sqlite
def test_bad_limits_are_refused(shop):
    call, _ = api(shop)
    _, chains = shop.start()
    numbers = [{}, {"concurrent": 0}, {"concurrent": True}, {"concurrent": 1.5}, {"rate": "0/s"}, {"rate": "often"}]
    for bad in [*numbers, {"rate": (0, 5)}, {"rate": (5, 0)}, {"rate": 5}]:
        with pytest.raises(InvalidTrigger):
            Limit("k", **bad)
    for key in ("", "{0}", "{}", "{a.b}", "{a[0]}", "{a!r}", "{a:>5}", "{a"):
        with pytest.raises(InvalidTrigger):
            Limit(key, concurrent=1)
    typo = Limit("{tennant}", concurrent=1)
    for message, refused in {
        "no argument of the task api": lambda: chains.enqueue(call.s("a"), limits=typo),
        "does not have": lambda: chains.enqueue("elsewhere", limits=typo),
        "any one task of the canvas": lambda: chains.enqueue(call.s("a") | call.s(), limits=typo),
        "takes a Limit": lambda: chains.enqueue(shop.ok, limits="one"),
        "a key each": lambda: chains.enqueue(shop.ok, limits=[ONE, Limit("one", concurrent=2)]),
        "`overlap` cannot be set": lambda: chains.enqueue(shop.ok.s().set(overlap="skip")),
        "`unique` cannot be set": lambda: chains.batch([shop.ok.s().set(unique=True)]),
        "only on a task inside it": lambda: chains.enqueue(group(shop.ok.s()).set(limits=ONE)),
    }.items():
        with pytest.raises(InvalidTrigger, match=message):
            refused()
    assert list(chains.triggers()) == []
    call.limits = typo
    with pytest.raises(InvalidTrigger, match="tennant"):
        shop.sim.restart()


@only_sqlite
def test_a_signature_can_set_a_limit_and_keys_take_defaults_and_any_length(shop):
    call, _ = api(shop)
    sim, chains = shop.start()
    sim.takes(call, 10)
    limit = Limit("{tenant}/{page}", concurrent=1)
    chains.enqueue(group(call.s(tenant).set(limits=limit) for tenant in ("a", "a", "x" * 300 + "1", "x" * 300 + "2")))
    sim.advance(1)
    assert [(len(key), *counts) for key, *counts in in_use(chains)] == [(3, 1, 1), (255, 1, 0), (255, 1, 0)]


def test_cancelling_a_blocked_plain_run_ends_its_chord_and_removing_a_blocked_job_ends_it(shop):
    call, starts = api(shop, limits=ONE)
    sim, chains = shop.start()
    sim.takes(call, 10)
    both = chord([call.s("first"), call.s("second").set(task_id="second")])(shop.ok.s())
    job = chains.enqueue(call.s("third"), delay=1)
    sim.advance(2)
    assert chains.cancel("second") and chains.remove(job)
    sim.advance(100)
    assert (len(starts), shop.app.AsyncResult("second").state, both.state) == (1, "REVOKED", "FAILURE")


@only_sqlite
def test_our_fields_are_refused_on_a_call_that_does_not_go_to_the_store(shop):
    shop.start()
    for fields in ({"wait_for": "go"}, {"limits": ONE}, {"unique": True}, {"exclusive": "x"}, {"recover": True}):
        with pytest.raises(InvalidTrigger, match="only through the store"):
            shop.ok.s().set(**fields).delay()
