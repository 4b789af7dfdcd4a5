"""Removing the declared triggers and links that no live node declares any more, safely during a rolling deploy."""

import json
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from beatstore.commands import declarations, stopping
from beatstore.db.transaction import Tx
from beatstore.engine import links
from beatstore.model import Key
from beatstore.model.cluster_rows import DeclarationRow, NodeRow
from beatstore.model.rows import LinkRow, TriggerRow


def announce(tx: Tx, node: NodeRow, declared: Mapping[Key, str], link_ids: Collection[str]) -> None:
    """Say what this node declares, by digest, so that other nodes leave it in place."""
    tx.execute(
        "INSERT INTO {node_declarations} (id, triggers, links) VALUES (:id, :triggers, :links) "
        + tx.dialect.upsert("id", "triggers = :triggers, links = :links"),
        id=node.id,
        triggers=json.dumps({declarations.id_of(key)[:20]: value[:20] for key, value in declared.items()}),
        links=json.dumps(sorted(link_ids)),
    )


def _announced(tx: Tx, node: NodeRow, column: str) -> list[str]:
    return tx.column(
        f"SELECT d.{column} FROM {{node_declarations}} d JOIN {{nodes}} n ON n.id = d.id "
        "WHERE n.app = :app AND n.id <> :id",
        app=node.app,
        id=node.id,
    )


def follows_rows(announced: Iterable[Container[str]]) -> bool:
    """Whether one of these schedulers follows django-celery-beat's rows."""
    return any(declarations.id_of(declarations.ALL_ROWS)[:20] in each for each in announced)


def drop(tx: Tx, doomed: Sequence[DeclarationRow]) -> None:
    """Remove these declarations and their triggers."""
    for row in doomed:
        tx.remove(row)
    stopping.remove(tx, tx.find(TriggerRow, "id", (row.trigger_id for row in doomed), "lock"))


def retract(tx: Tx, node: NodeRow, declared: Mapping[Key, str]) -> tuple[list[Key], set[Key]]:
    """Remove what no live scheduler of the app declares.

    Returns the keys removed, and those of this node's that are not stored as any live scheduler has them.
    """
    links.lock_writers(tx)
    others = [json.loads(text) for text in _announced(tx, node, "triggers")]
    stale, gone = declared.keys() - {declarations.ALL_ROWS}, []
    keeps_rows = declarations.ALL_ROWS in declared or follows_rows(others)
    for row in declarations.of_app(tx, node.app, with_rows=not keeps_rows):
        key, versions = Key(row.name, row.grp), {other.get(row.id[:20]) for other in others} - {None}
        if declared.get(key) == row.digest or row.digest[:20] in versions:
            stale.discard(key)
        elif key not in declared and not versions:
            gone.append(row)
    drop(tx, gone)
    return [Key(row.name, row.grp) for row in gone], stale


def sync_links(
    tx: Tx, node: NodeRow, declared: Sequence[LinkRow], has_code_of: Callable[[LinkRow], bool], starting: bool
) -> None:
    """Store this node's links, and drop those that its code shows to be gone.

    A node speaks only for children whose code it has or should have, and only if it started after the link
    was last declared: otherwise an old worker would drop a new link as soon as its declarers were stopped.
    """
    stored, mine = links.lock_all(tx), {link.id for link in declared}
    theirs = {id for text in _announced(tx, node, "links") for id in json.loads(text)}
    superseded = {(link.parent, link.child) for link in declared}
    running = set(tx.column("SELECT DISTINCT app FROM {nodes}"))
    for link in list(stored.values()):
        if link.app not in (None, node.app, *running) and (link.parent, link.child) in superseded:
            tx.remove(stored.pop(link.id))  # the same link, under a name that the app had before
        if link.app != node.app or link.id in mine or link.stored_at > node.started_at:
            continue
        # A changed decorator replaces the old one at once, or the child might run with either's arguments.
        if (starting and (link.parent, link.child) in superseded) or (link.id not in theirs and has_code_of(link)):
            tx.remove(stored.pop(link.id))
    replaced = {(link.parent, link.child) for link in stored.values() if link.id in theirs - mine}
    for link in declared:
        if starting or (link.id not in stored and (link.parent, link.child) not in replaced):
            links.put(tx, stored, link)
    # During a deploy that turns a link around, the old release's link must give way, not stop the new one.
    outgoing = [link for link in stored.values() if link.app == node.app and link.id not in mine]
    reversed_here = [link for link in outgoing if (link.child, link.parent) in superseded and has_code_of(link)]
    for link in reversed_here:
        tx.remove(stored.pop(link.id))
    links.refuse_cycles((link.parent, link.child) for link in stored.values())
