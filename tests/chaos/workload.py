"""What is asked of the cluster. Each request is noted in the journal, which is how the audit learns of it."""

import time
from datetime import UTC, datetime

from celery import group

from celery_chains import Every, Limit, StoreUnavailable, Trigger

#: The fields of each recurring trigger. Every slot of one with `fire_all` and `recover` must run to its end.
RECURRING = {
    "every_slot": {"misfire": "fire_all", "recover": True},
    "skip": {"overlap": "skip"},
    "buffer_one": {"overlap": "buffer_one", "recover": True},
    "buffer_all": {"overlap": "buffer_all", "misfire": "fire_all", "recover": True},
    "cancel_previous": {"overlap": "cancel_previous"},
    "exclusive_a": {"exclusive": "shared", "overlap": "skip"},
    "exclusive_b": {"exclusive": "shared", "overlap": "buffer_one", "recover": True},
    "exclusive_c": {"exclusive": "shared"},
}

#: By the `key` of a batch's members.
LIMITS = {
    "two": [Limit("two", concurrent=2)],
    "one of two": [Limit("{key}", concurrent=1), Limit("two", concurrent=2)],
    "paced": [Limit("paced", rate=(25, 5))],
}


def schedule_recurring(cluster, interval, names=RECURRING):
    first = int(time.time()) + 2
    for name in names:
        fields = RECURRING[name]
        every = interval * (
            4 if name == "buffer_all" else 1
        )  # one at a time through a busy queue, it would fall behind
        task, start = cluster.task("tick", interval, long_every=5), datetime.fromtimestamp(first, UTC)
        cluster.chains.schedule(Trigger(name, task, schedule=Every(every), start_at=start, **fields))
        cluster.journal.note(event="trigger", name=name, first=first, interval=every, **fields)


def job(name, after=None, on="success", *, task="step", recover=True, **behaviour):
    """`behaviour` holds arguments of the task."""
    return dict(kind="job", name=name, after=after, on=on, task=task, recover=recover, behaviour=behaviour)


def batch(name, members):
    return dict(kind="batch", name=name, after=None, members=members)


def canvas(name, width, behaviour):
    """`first | group(left | below, fans out) | last`, with the steps that its fan-out will add.

    Each step names those that it follows, and the arguments that their results make.
    """

    def step(suffix, after, given, **its):
        return dict(
            kind="step", name=f"{name}.{suffix}", after=[f"{name}.{each}" for each in after], given=given, behaviour=its
        )

    fanned = [f"fan.{n}" for n in range(width)]
    members = [
        step("first", [], [], **behaviour()),
        step("left", ["first"], [f"{name}.first"], **behaviour()),
        step("below", ["left"], [f"{name}.left"], **behaviour()),
        step("fan", ["first"], [f"{name}.first"], width=width, **behaviour()),
        *(step(each, ["fan"], []) for each in fanned),
        step("fan.all", ["fan", *fanned], [[f"{name}.{each}" for each in fanned]]),
        step("last", ["below", "fan.all"], [[f"{name}.below", f"{name}.fan.all"]], **behaviour()),
    ]
    return dict(kind="canvas", name=name, after=None, members=members)


def link(leader):
    return dict(kind="link", name=f"{leader}.follower", after=leader, on="success")


def random_order(random, name):
    """A chain, batch (perhaps limited), canvas, join, linked task or job without recovery. Parents first."""

    def behaviour(failures=0.1):
        chosen = {"fails": random.random() < failures, "flaky": random.random() < 0.05}
        chosen["seconds"] = random.choices([0, 0.02, 0.5], [70, 27, 3])[0]
        return {key: value for key, value in chosen.items() if value}

    handlers = [job(f"{name}.{on}", name, on, **behaviour()) for on in ("success", "failure")]
    # Few are limited, or their lines would grow for as long as the load lasts.
    shares = {"chain": 8, "batch": 4, "limited": 1, "canvas": 4, "join": 4, "link": 4, "fragile": 4}
    match random.choices([*shares], [*shares.values()])[0]:
        case "chain":
            order = [job(name, **behaviour())]
            for n in range(random.randint(2, 6)):
                on = random.choices(["success", "always", "any_outcome", "no_success"], [12, 5, 2, 1])[0]
                order.append(job(f"{name}.{n}", order[-1]["name"], on, **behaviour()))
            return order
        case "batch":
            members = [job(f"{name}.{n}", task="member", **behaviour(0.04)) for n in range(random.randint(2, 12))]
            return [batch(name, members), *handlers]
        case "limited":
            key, size = random.choice([*LIMITS]), random.randint(2, 6)
            members = [job(f"{name}.{n}", task="member", key=key, **behaviour(0.04)) for n in range(size)]
            return [batch(name, members), *handlers]
        case "canvas":
            return [canvas(name, random.randint(0, 8), lambda: behaviour(0.04)), *handlers]
        case "join":
            parents = [job(f"{name}.{n}", **behaviour()) for n in range(random.randint(2, 4))]
            on = random.choice(["success", "success", "failure", "always"])
            return [*parents, job(f"{name}.join", [each["name"] for each in parents], on, **behaviour())]
        case "link":
            return [job(name, task="leader", **behaviour()), link(name)]
    return [job(name, recover=False, **behaviour()), *handlers]


def submit(cluster, order):
    """Store an order in one transaction. If the store fails meanwhile, it is noted as unsure: all or nothing."""

    def call(part):
        return cluster.task(part["task"], part["name"], **part["behaviour"])

    began = time.time()
    try:
        with cluster.chains.transaction() as tx:
            handles = {}
            for part in order:
                name = part["name"]
                if part["kind"] == "batch":
                    key = part["members"][0]["behaviour"].get("key")
                    handles[name] = tx.batch(map(call, part["members"]), limits=LIMITS.get(key))
                    for member, handle in zip(part["members"], handles[name].jobs, strict=True):
                        member["id"] = handle.id
                elif part["kind"] == "canvas":
                    steps = (cluster.task("piece", name=each["name"], **each["behaviour"]) for each in part["members"])
                    first, left, below, fan, *_, last = steps
                    handles[name] = tx.enqueue(first | group(left | below, fan) | last, name=name, recover=True)
                elif part["kind"] == "job":
                    above = (
                        [*map(handles.get, part["after"])]
                        if isinstance(part["after"], list)
                        else handles.get(part["after"])
                    )
                    parent = {"after": above, "on": part["on"]} if above else {}
                    handles[name] = tx.enqueue(call(part), name=name, recover=part["recover"], **parent)
                    part["id"] = handles[name].id
                else:
                    part["leader_id"] = handles[part["after"]].id
        sure = True
    except StoreUnavailable:
        sure = False
    cluster.journal.note(event="order", parts=order, sure=sure, since=began)
    return sure
