"""Storing many triggers. Where a client would be slow, it stores one and that one is copied."""

import json
import os
import secrets
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import sqlalchemy as sa

from benchmarks.apps import INTERVAL, WARM_UP, due_times
from benchmarks.rig import PATIENCE, Failed, connect
from celery_chains import Every, State, Trigger


def store_ours(rig, count, due):
    every = Every(INTERVAL)
    # The warm-up triggers go by themselves, or their start would be past by the time that they are stored.
    for times in (due_times(0, due), due_times(count, due, warm_up=0)):
        rig.chains.schedule(*(Trigger(name, rig.mark, schedule=every, start_at=at) for name, at in times))


def store_redbeat(rig, count, due, warm_up=WARM_UP):
    from celery.schedules import schedule
    from redbeat.schedulers import RedBeatSchedulerEntry, get_redis

    client, models = get_redis(rig.app), {}
    with client.pipeline(transaction=False) as pipe:
        for name, at in due_times(count, due, warm_up):
            if at not in models:
                entry = RedBeatSchedulerEntry(name, "mark", schedule(INTERVAL), last_run_at=at - INTERVAL, app=rig.app)
                models[at] = client.hgetall(entry.save().key)
            key, model = RedBeatSchedulerEntry.generate_key(rig.app, name), models[at]
            definition = json.dumps(json.loads(model["definition"]) | {"name": name})
            pipe.hset(key, mapping=model | {"definition": definition})
            # The score that it gives an entry which really ran one interval ago.
            pipe.zadd(rig.app.redbeat_conf.schedule_key, {key: int(at.timestamp())})
            if len(pipe) >= 2000:
                pipe.execute()
        pipe.execute()


def store_django(rig, count, due):
    """Returns the environment of the site's beat."""
    database = rig.enter_context(_django_database())
    env = {"DJANGO_SETTINGS_MODULE": "benchmarks.django_site", "BENCH_DATABASE": json.dumps(database)}
    rig.callback(lambda: [process.close() for process in rig.project.processes])  # before their schema is dropped
    loader = rig.project.python("-m", "benchmarks.django_site", count, due, env=env)
    if loader.wait(PATIENCE):
        raise Failed(f"Django could not store its periodic tasks.\n{loader.logs()[-2000:]}")
    return env


@contextmanager
def _django_database():
    url, schema = sa.make_url(os.environ["CHAINS_TEST_POSTGRES"]), f"bench_{secrets.token_hex(5)}"
    with connect(url) as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        try:
            yield {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": url.database,
                "USER": url.username or "",
                "PASSWORD": url.password or "",
                "HOST": url.host or "",
                "PORT": url.port or "",
                "OPTIONS": {**url.query, "options": f"-c search_path={schema}"},
            }
        finally:
            connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")


def copy_ours(rig, count, due):
    """`count` triggers whose slots are spread over the half day after `due`, and a continuation of each."""
    start = datetime.fromtimestamp(due, UTC)
    rig.chains.schedule(Trigger("trigger", rig.mark, schedule=Every(INTERVAL), start_at=start))
    rig.chains.schedule(Trigger("awaiting", rig.mark, after="trigger"))
    table, step = f"{rig.store.prefix}triggers", 43_200_000_000 // count

    def id_of(kind):
        return f"'0000000{kind}-0000-4000-8000-' || lpad(to_hex(n), 12, '0')"

    def name_of(column):
        return f"{column} || '-' || lpad(n::text, 8, '0')"

    changes = {"name": name_of("name"), "parent_name": name_of("parent_name")}
    changes |= {column: f"{column} + n * {step}" for column in ("start_at", "origin", "slot_at", "due_at")}
    own = {"trigger": {"id": id_of(1)}, "awaiting": {"id": id_of(2), "parent_id": id_of(1)}}
    with connect(rig.store.url) as connection:
        columns = [column["name"] for column in sa.inspect(connection).get_columns(table)]
        for model, ids in own.items():
            values = ", ".join((changes | ids).get(column, column) for column in columns)
            connection.exec_driver_sql(
                f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} "
                f"FROM {table}, generate_series(1, {count - 1}::bigint) n WHERE grp = 'default' AND name = '{model}'"
            )
        connection.exec_driver_sql(f"VACUUM ANALYZE {table}")  # or autovacuum would, while we measure
        with suppress(sa.exc.ProgrammingError):  # it takes a superuser
            connection.exec_driver_sql("CHECKPOINT")  # or the server would be writing all this out meanwhile
    for model, state in (("trigger", State.NORMAL), ("awaiting", State.AWAITING)):
        copy = rig.chains.get(f"{model}-{count - 1:08}")
        if copy is None or copy.state != state:
            raise Failed(f"A copy of the row {model!r} reads as {copy}. Fit copy_ours() to the schema.")
