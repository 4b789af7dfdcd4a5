import re
from datetime import timedelta

import pytest

from celery_chains import Trigger
from celery_chains.flower.metrics import Metrics
from celery_chains.operations.operator import Operator
from tests.support.needs import ROOT

SUCCEEDED = "chains_firings_total succeeded"


def scrape(metrics):
    metrics._count_at = 0
    metrics.refresh()
    samples = (sample for family in metrics.collect() for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_counters_count_each_new_row_once_however_history_is_pruned(shop):
    shop.app.conf.chains_keep_history = timedelta(hours=1)
    sim, chains = shop.start()
    chains.enqueue(shop.ok).wait(5)
    metrics = Metrics(Operator(shop.app))
    assert scrape(metrics)[SUCCEEDED] == 0
    for task in (shop.ok, shop.ok, shop.bad):
        chains.enqueue(task)
    sim.outage(10)
    sim.advance(0)
    seen = scrape(metrics)
    assert (seen[SUCCEEDED], seen["chains_firings_total failed"], seen["chains_lateness_seconds_sum"]) == (2, 1, 30)
    sim.advance(7200)
    assert list(chains.history()) == []
    for _ in range(5):
        chains.enqueue(shop.ok).wait(5)
    assert scrape(metrics)[SUCCEEDED] == scrape(metrics)[SUCCEEDED] == 7


@pytest.mark.parametrize("store", ["postgres", "mariadb"], indirect=True)
def test_a_record_that_commits_after_a_later_one_is_counted(shop):
    _, chains = shop.start()
    metrics, job = Metrics(Operator(shop.app)), chains.enqueue(shop.ok, hold=True)
    other = chains.enqueue(shop.ok, hold=True)
    scrape(metrics)
    with chains.transaction() as slow:
        slow.cancel(job)
        chains.cancel(other)
        assert scrape(metrics)["chains_firings_total cancelled"] == 1
    assert scrape(metrics)["chains_firings_total cancelled"] == scrape(metrics)["chains_firings_total cancelled"] == 2


def test_misfires_and_skips_are_apart_and_gauges_follow_the_store(shop):
    sim, chains = shop.start()
    metrics = Metrics(Operator(shop.app))
    scrape(metrics)
    chains.schedule(
        Trigger("tick", shop.ok, schedule=60, overlap="skip", exclusive=False), Trigger("child", shop.bad, after="tick")
    )
    sim.takes(shop.ok, 150)
    sim.outage(250)
    seen = scrape(metrics)
    assert (seen["chains_oldest_overdue_seconds"], seen["chains_live_schedulers"]) == (190, 0)
    assert (seen["chains_triggers normal"], seen["chains_triggers awaiting"], seen["chains_triggers error"]) == (
        1,
        1,
        0,
    )
    sim.advance(120)
    seen = scrape(metrics)
    assert (seen["chains_misfires_total"], seen["chains_overlap_skips_total"]) == (4, 2)
    assert seen["chains_oldest_overdue_seconds"] == 0


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_the_alert_rules_and_the_docs_name_only_metrics_that_exist(shop):
    shop.start()
    exported = {name.split()[0] for name in scrape(Metrics(Operator(shop.app)))}
    rules = set(
        re.findall(r"chains_\w+", " ".join(re.findall(r"expr: .*", (ROOT / "examples/alerts.yml").read_text())))
    )
    first_cells = re.findall(r"^\| (`chains_.*?) \|", (ROOT / "docs/flower.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"chains_\w+", " ".join(first_cells)))
    assert rules and rules <= exported
    assert documented == {re.sub("_(bucket|count|sum)$", "", name) for name in exported if "_created" not in name}
