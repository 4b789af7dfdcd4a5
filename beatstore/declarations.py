"""Triggers and links that code or a file declares, kept in step with the nodes that declare them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from beatstore import inheritance, links, stopping, triggers
from beatstore.errors import AlreadyExists
from beatstore.model import Key, new_id
from beatstore.rows import DeclarationRow, LinkRow, NodeRow, TriggerRow
from beatstore.sql import copy_of
from beatstore.text import digest
from beatstore.transaction import Tx


@dataclass
class Declared:
    row: TriggerRow
    digest: str  # while this stays the same, the stored trigger is left alone
    source: str
    last_run: int | None = None  # under another scheduler; counts only when the trigger is first stored


def _id(key: Key) -> str:
    return digest(key.group, key.name)


def _describe(declaration: DeclarationRow | None) -> str:
    if declaration is None:
        return "a trigger made at run time"
    return f"{declaration.source} of the app {declaration.app!r}" if declaration.app else declaration.source


def declare(tx: Tx, app: str | None, items: Sequence[Declared]) -> tuple[list[Key], list[Key]]:
    """Store those that are new or changed, all or none. Returns their keys, and those whose end has passed.

    With no `app` they are loaded at run time, and so may replace whatever else was made at run time.
    """
    links.take_turns(tx)
    known = {row.id: row for row in tx.find(DeclarationRow, "id", (_id(item.row.key) for item in items), "lock")}
    changed = [
        item
        for item in items
        if (old := known.get(_id(item.row.key))) is None or (old.app, old.digest) != (app, item.digest)
    ]
    existing = triggers.by_keys(tx, (item.row.key for item in changed))
    rows = []
    for item in changed:
        row, old, stored = copy_of(item.row), known.get(_id(item.row.key)), existing.get(item.row.key)
        if (stored and stored.app != app) or (old and old.app not in (app, None)):
            owner = f" of the app {app!r}" if app else ""
            other = old if old and (stored is None or stored.id == old.trigger_id) else None
            raise AlreadyExists(
                f"The key {row.key}, declared by {item.source}{owner}, belongs to {_describe(other)}. "
                "Rename one of them, or remove the other."
            )
        if stored and stored.keep_payload and row.keep_payload:
            row.payload = inheritance.merged_payload(row.payload, stored.payload)
        row.app = app
        rows.append(row)
    last_runs = {item.row.key: min(item.last_run, tx.now) for item in changed if item.last_run is not None}
    now_stored = triggers.store(tx, rows, replace=True, leave_out_ended=True, last_runs=last_runs)
    ids = {row.key: row.id for row in now_stored if row.stage != "complete"}
    for item in changed:
        key = item.row.key
        if old := known.get(_id(key)):
            tx.remove(old)
        tx.add(DeclarationRow(_id(key), key.group, key.name, app, item.digest, ids.get(key, ""), item.source))
    return list(ids), [item.row.key for item in changed if item.row.key not in ids]


def of_app(tx: Tx, app: str) -> list[DeclarationRow]:
    return tx.find(DeclarationRow, "app", [app])


def forget(tx: Tx, key: Key, only_loaded: bool = False) -> bool:
    """Drop what is known of a declaration, so that whoever declares it stores it anew."""
    row = tx.get(DeclarationRow, _id(key))
    if row is None or (row.app is None) != only_loaded:
        return False
    tx.remove(row)
    if row.app is not None:
        change = tx.dialect.upsert("id", "content = :mark")
        tx.execute("INSERT INTO {meta} (id, content) VALUES ('declarations', :mark) " + change, mark=new_id())
    return True


def announce(tx: Tx, node: NodeRow, declared: Mapping[Key, str], link_ids: Collection[str]) -> None:
    """Say what this node declares, by digest, so that other nodes leave it in place."""
    tx.execute(
        "INSERT INTO {node_declarations} (id, triggers, links) VALUES (:id, :triggers, :links) "
        + tx.dialect.upsert("id", "triggers = :triggers, links = :links"),
        id=node.id,
        triggers=json.dumps({_id(key)[:20]: value[:20] for key, value in declared.items()}),
        links=json.dumps(sorted(link_ids)),
    )


def _announced(tx: Tx, node: NodeRow, column: str) -> list[str]:
    return tx.column(
        f"SELECT d.{column} FROM {{node_declarations}} d JOIN {{nodes}} n ON n.id = d.id "
        "WHERE n.app = :app AND n.id <> :id",
        app=node.app,
        id=node.id,
    )


def retract(tx: Tx, node: NodeRow, declared: Mapping[Key, str]) -> tuple[list[Key], set[Key]]:
    """Remove what no live scheduler of the app declares.

    Returns the keys removed, and those of this node's that are not stored as any live scheduler has them.
    """
    links.take_turns(tx)
    others = [json.loads(text) for text in _announced(tx, node, "triggers")]
    stale, gone = set(declared), []
    for row in of_app(tx, node.app):
        key, versions = Key(row.name, row.grp), {other.get(row.id[:20]) for other in others} - {None}
        if declared.get(key) == row.digest or row.digest[:20] in versions:
            stale.discard(key)
        elif key not in declared and not versions:
            gone.append(row)
            tx.remove(row)
    stopping.remove(tx, tx.find(TriggerRow, "id", (row.trigger_id for row in gone), "lock"))
    return [Key(row.name, row.grp) for row in gone], stale


def sync_links(
    tx: Tx, node: NodeRow, declared: Sequence[LinkRow], has_code_of: Callable[[LinkRow], bool], starting: bool
) -> None:
    """Store this node's links, and drop those that its code shows to be gone.

    A node speaks only for children whose code it has, and only if it started after the link was last
    declared: otherwise an old worker would drop a new link as soon as the nodes that declare it were stopped.
    """
    stored, mine = links.lock_all(tx), {link.id for link in declared}
    theirs = {id for text in _announced(tx, node, "links") for id in json.loads(text)}
    superseded = {(link.parent, link.child) for link in declared}
    for link in list(stored.values()):
        if link.app != node.app or link.id in mine or link.declared_at > node.started_at:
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
