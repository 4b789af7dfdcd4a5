"""What a worker keeps of its attempts outside the store: markers and reports."""

import multiprocessing
import time

import psutil
import pytest

from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from celery_chains.worker import markers
from celery_chains.worker.markers import ROOM, Marker, Markers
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


@pytest.fixture
def main(tmp_path):
    return Markers(tmp_path)


@pytest.fixture(params=["forked", "spawned"])
def pool(request, tmp_path, main):
    return Marker(tmp_path, main if request.param == "forked" else None)


def test_a_token_is_held_while_its_process_runs_it_and_is_never_held_again(main, pool, in_process):
    dead, _ = in_process(lambda: pool.hold("dead"))
    in_process(lambda: pool.hold("running"))
    in_process(lambda: (pool.hold("done"), pool.let_go("done")))
    kill(dead)
    assert main.held() == {"running"}
    assert [in_process(lambda token=token: pool.hold(token))[1] for token in ("new", "dead", "done")] == [1, 0, 0]


def test_a_task_is_sure_never_to_begin_only_once_its_process_has_given_up_or_gone(main, pool, in_process):
    in_process(lambda: pool.hold("alive"))
    kill(in_process(lambda: pool.hold("claiming"))[0])
    in_process(lambda: (pool.hold("earlier"), pool.begin(), pool.hold("left"), pool.let_go("left")))
    kill(in_process(lambda: (pool.hold("running"), pool.begin()))[0])
    kill(in_process(lambda: (pool.hold("done"), pool.begin(), pool.let_go("done")))[0])
    assert main.never_begun() == {"claiming", "left"}
    assert list(filter(main.may_have_begun, ["alive", "claiming", "left", "running", "done"])) == ["running", "done"]
    main.tidy(set)
    assert main.never_begun() == {"claiming", "left"}


def test_the_marker_of_a_dead_process_is_used_again_once_its_token_is_not_wanted(main, pool, in_process, monkeypatch):
    monkeypatch.setattr(markers, "_MARKERS", 3)
    in_process(lambda: pool.hold("running"))
    for token in ("wanted", "other"):
        kill(in_process(lambda token=token: pool.hold(token))[0])
    assert in_process(lambda: pool.hold("with no marker"))[1]
    main.tidy(lambda: {"wanted"})
    assert in_process(lambda: [pool.hold("wanted"), pool.hold("other")])[1] == [False, True]
    assert main.held() == {"running", "other"}


def test_markers_outlast_an_emptied_folder_and_no_file_stays_open_for_nothing(tmp_path, main, pool, in_process):
    before, _ = in_process(lambda: (pool.hold("before"), pool.leave_fallback(report("before"))))
    open_files = psutil.Process().num_fds()
    for _ in range(5):
        (tmp_path / "markers").unlink()
        main.tidy(set)
    assert psutil.Process().num_fds() <= open_files + 2
    in_process(lambda: pool.hold("after"))
    kill(before)
    assert (main.held(), main.last_fallback("before")) == ({"after"}, report("before"))


def test_the_last_fallback_that_fits_counts_and_none_of_an_earlier_attempt(main, pool, in_process):
    def leave(token, *results):
        pool.hold(token)
        for result in results:
            pool.leave_fallback(report(token, result))

    in_process(lambda: [leave("earlier", "1", "2", "3"), leave("token", "a", "b", "x" * ROOM)])
    in_process(lambda: [leave("other", "1"), leave("with none")])
    assert [main.last_fallback(token) for token in ("token", "with none")] == [report("token", "b"), None]


def test_a_worker_remembers_only_its_newest_reports(tmp_path):
    spool, third = MainSpool(tmp_path), "x" * (MOST_REMEMBERED // 3)
    for token in "abcd":
        spool.keep(report(token, third), recorded=True)
    assert [each.token for each in spool.recorded_since(0)] == ["c", "d"]
