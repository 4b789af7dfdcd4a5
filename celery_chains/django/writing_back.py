"""Writing runs back to django-celery-beat's rows, so that its admin stays true and its scheduler can take over."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from django.db import connections, transaction
from django.db.models import Case, F, IntegerField, Value, When

from beatstore.model.cluster_rows import RowRunRow
from celery_chains.django import rows
from celery_chains.django.rows import Past


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    with transaction.atomic(rows.alias()):
        if not connections[rows.alias()].features.has_select_for_update:
            rows.table().filter(id=-1).update(enabled=False)  # SQLite waits for its lock only before the first read
        yield


def write_runs(ids: Mapping[str, int], read_runs: Callable[[], list[RowRunRow]]) -> list[RowRunRow]:
    """Write the runs of these rows in one statement, and return them. `ids` are by the triggers' names.

    The runs are read under the rows' locks, and a row's last run says which it has had, so none counts twice.
    """
    with _writing():
        locked = rows.table().filter(id__in=ids.values()).order_by("id").select_for_update()
        found = {id: (once, Past(*past)) for id, once, *past in locked.values_list("id", "one_off", *Past._fields)}
        times, runs = defaultdict[int, list[int]](list), read_runs()
        for run in runs:
            if ids.get(run.name) in found:
                times[ids[run.name]].append(run.ran_at)
        last_runs, counts = {}, {}
        for id, moments in times.items():
            one_off, past = found[id]
            if new := [at for at in moments if past.last_run not in moments or at > past.last_run]:
                last_runs[id] = rows.as_last_run(max(new[-1], past.last_run or 0))
                counts[id] = 0 if one_off else len(new)  # django-celery-beat never runs a one-off that has a count
        if counts:
            rows.table().filter(id__in=counts).update(
                last_run_at=_by_id(last_runs), total_run_count=F("total_run_count") + _by_id(counts)
            )
    return runs


def _by_id(values: Mapping[int, Any]) -> Any:
    alike = defaultdict(list)  # rows that fired together have one time
    for id, value in values.items():
        alike[value].append(id)
    return Case(*(When(id__in=ids, then=Value(value)) for value, ids in alike.items()))


def disable(ids: Iterable[int], is_finished: Callable[[rows.Row, Past], bool]) -> list[rows.Row]:
    """Disable those of the rows that have finished, as they are under their locks. Returns them."""
    with _writing():
        locked = rows.with_pasts(rows.table().filter(id__in=ids).order_by("id").select_for_update())
        finished = [row for row, past in locked if is_finished(row, past)]
        count = Case(When(one_off=True, then=Value(0)), default=F("total_run_count"), output_field=IntegerField())
        rows.table().filter(id__in=[row.id for row in finished]).update(enabled=False, total_run_count=count)
    return finished
