"""What a worker keeps of its attempts outside the store: markers, fallbacks and reports."""

import multiprocessing
import time

import pytest

from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from celery_chains.worker.fallbacks import FULL, Fallbacks
from celery_chains.worker.markers import Markers
from celery_chains.worker.spool import MOST_REMEMBERED, MainSpool
from tests.support.waiting import TIMEOUT


@pytest.fixture
def in_process():
    """Does something in a new process, which then stays alive. Returns that process, and the result."""
    context, started = multiprocessing.get_context("fork"), []

    def start(work):
        ours, theirs = context.Pipe()
        started.append(context.Process(target=lambda: (theirs.send(work()), time.sleep(TIMEOUT))))
        started[-1].start()
        assert ours.poll(TIMEOUT)
        return started[-1], ours.recv()

    yield start
    for process in started:
        kill(process)


def kill(process):
    process.kill()
    process.join()


def report(token, result=None):
    return Report(ReportKind.ENDED, "id", token, 1, Ending(Outcome.SUCCEEDED, result=result))


def test_a_token_is_held_while_its_process_runs_it_and_is_never_held_again(tmp_path, in_process):
    main, pool = Markers(tmp_path, in_main_process=True), Markers(tmp_path, in_main_process=False)
    dead, _ = in_process(lambda: pool.hold("dead"))
    in_process(lambda: pool.hold("running"))
    in_process(lambda: (pool.hold("done"), pool.let_go("done")))
    kill(dead)
    assert main.held() == {"running"}
    assert [in_process(lambda token=token: pool.hold(token))[1] for token in ("new", "dead", "done")] == [1, 0, 0]


def test_the_slot_of_a_dead_process_is_used_again_once_its_token_is_not_wanted(tmp_path, in_process):
    main, pool = Markers(tmp_path, in_main_process=True), Markers(tmp_path, in_main_process=False)
    in_process(lambda: pool.hold("running"))
    for token in ("wanted", "other"):
        kill(in_process(lambda token=token: pool.hold(token))[0])
    size = (tmp_path / "markers").stat().st_size
    main.tidy(lambda: {"wanted"})
    assert in_process(lambda: [pool.hold("wanted"), pool.hold("other")])[1] == [False, True]
    assert (main.held(), (tmp_path / "markers").stat().st_size) == ({"running", "other"}, size)


def test_a_process_marks_in_a_new_file_once_the_old_one_is_deleted(tmp_path, in_process):
    pool = Markers(tmp_path, in_main_process=False)
    in_process(lambda: (pool.hold("before"), (tmp_path / "markers").unlink(), pool.hold("after")))
    assert Markers(tmp_path, in_main_process=True).held() == {"after"}


def test_the_last_whole_fallback_counts(tmp_path):
    fallbacks = Fallbacks(tmp_path)
    for result in ("x" * FULL, "second", "third"):
        fallbacks.leave(report("token", result))
    fallbacks.leave(report("other"))
    assert fallbacks.last("token").ending.result == "third"
    last = max(tmp_path.iterdir())
    last.write_text(last.read_text().partition("third")[0])
    assert (fallbacks.last("token").ending.result, fallbacks.last("other")) == ("second", None)


def test_fallbacks_are_deleted_once_they_are_not_wanted_and_their_file_gets_no_more(tmp_path, in_process):
    fallbacks = Fallbacks(tmp_path)
    kill(in_process(lambda: fallbacks.leave(report("of the dead")))[0])
    tokens = {"full": "x" * FULL, "wanted": "x" * FULL, "open": None}
    for token, result in tokens.items():
        fallbacks.leave(report(token, result))
    fallbacks.tidy(lambda: {"wanted"})
    assert [token for token in ("of the dead", *tokens) if fallbacks.last(token)] == ["wanted", "open"]


def test_a_process_leaves_fallbacks_in_a_new_file_once_the_old_one_is_deleted(tmp_path):
    fallbacks = Fallbacks(tmp_path)
    fallbacks.leave(report("before"))
    next(tmp_path.iterdir()).unlink()
    fallbacks.leave(report("after"))
    assert fallbacks.last("after") == report("after")


def test_a_worker_remembers_only_its_newest_reports(tmp_path):
    spool, third = MainSpool(tmp_path), "x" * (MOST_REMEMBERED // 3)
    for token in "abcd":
        spool.keep(report(token, third), recorded=True)
    assert [each.token for each in spool.recorded_since(0)] == ["c", "d"]
