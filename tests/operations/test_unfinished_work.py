"""What `show` and `doctor` say of work that is on its way, or should be."""

from celery_chains.core.settings import Settings
from tests.operations.test_explanations import join, on_sqlite, problems, why


def test_a_replacement_that_celery_carries_is_named_once_it_has_gone_missing(shop, cli):
    steps = shop.ok.s().set(task_id="its own") | shop.ok.s()  # which the store cannot keep
    hand_on = shop.task("hand_on", lambda task: task.replace(steps))
    sim, chains = shop.start()
    job = chains.enqueue(hand_on)
    sim._poller.step()
    sim._worker.receive(sim._producer.next_request()), sim._worker.finish_one()
    assert sim._producer.next_request()["task"] == "ok"  # and the broker loses it

    patience = Settings.of(shop.app).resend_after
    sim.advance(patience)
    assert (
        why(cli, job.id) == "It is carried on by Celery tasks, its replacement or next attempt, and ends when they do."
    )
    assert problems(cli, "--only", "runs") == {}
    sim.advance(2 * patience)
    said = why(cli, job.id)
    assert "No worker has had one of them since 2030-01-07 12:00:00" in said and "cancel the firing" in said
    assert job.id in problems(cli, "--only", "runs")["runs"]
    assert job.cancel()
    assert (job.wait(60).outcome, problems(cli, "--only", "runs")) == ("cancelled", {})


@on_sqlite
def test_a_firing_that_is_unsent_then_sent_and_then_waits_for_its_retry(shop, cli, monkeypatch):
    again = shop.task("again", lambda task: task.retry(countdown=600))
    sim, chains = shop.start()
    job = chains.enqueue(again.s().set(queue="slow"))
    with monkeypatch.context() as broker_down:
        broker_down.setattr(sim._beat.publisher, "_connect", lambda: 1 / 0)
        sim._poller.step()
    said = why(cli, job.id)
    assert "the broker does not have it yet" in said and "No scheduler is running" in said
    sim._now += 20_000_000
    join(shop, "scheduler")
    assert "the broker may be down" in why(cli, job.id)

    sim._poller.step()
    said = why(cli, job.id)
    assert "was sent to the queue slow at 2030-01-07 12:00:20" in said and "No live worker serves" in said
    join(shop, "worker", ["slow"], ["again"])
    said = why(cli, job.id)
    assert "waiting behind other tasks" in said and "No live worker" not in said

    sim.advance()
    assert "waits for attempt 2, due at 2030-01-07 12:10:20" in why(cli, job.id)


@on_sqlite
def test_a_join_names_a_parent_that_it_still_waits_for(shop, cli):
    sim, chains = shop.start()
    parents = [chains.enqueue(shop.ok, name=name, hold=name == "late") for name in ("early", "late", "prompt")]
    job = chains.enqueue(shop.ok, after=parents)
    sim.advance()
    said = why(cli, job.id)
    assert "awaiting 1 of its 3 parents, among them late" in said
    assert said.endswith("Start late.")


@on_sqlite
def test_a_debounced_job_says_when_it_starts_or_which_job_it_follows(shop, cli):
    slow = shop.task("slow")
    sim, chains = shop.start()
    sim.takes(slow, 100)
    for _ in range(2):
        first = chains.enqueue(slow, unique="k", debounce=30)
        sim.advance(20)
    assert "fires next at 2030-01-07 12:00:50" in why(cli, first.id)
    sim.advance(20)
    said = why(cli, chains.enqueue(shop.ok, unique="k", debounce=30).id)
    assert "debounced, and is awaiting the end of the job before it, slow" in said and "has been running" in said


@on_sqlite
def test_doctor_names_every_queue_in_which_a_firing_waits_for_no_worker(shop, cli):
    sim, chains = shop.start()
    for queue in ("celery", "east", "west"):
        chains.enqueue(shop.ok.s().set(queue=queue))
    sim._poller.step()
    sim._beat.mark_sent()
    join(shop, "worker")
    assert problems(cli, "--only", "queues") == {"queues": "No live worker serves the queue east, west."}
