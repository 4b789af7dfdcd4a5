"""A scope that records each change in the transaction that makes it."""

from collections.abc import Callable
from typing import TypeVar

from beatstore.commands import audit
from beatstore.db.transaction import Tx
from beatstore.model.cluster_rows import AuditRow
from celery_chains.client.scopes import Scope
from celery_chains.core.runtime import Runtime

T = TypeVar("T")


class Audited(Scope):
    """Records `change` with each call, unless that returns False or 0. `check` may refuse the call by raising."""

    def __init__(self, runtime: Runtime, change: AuditRow, check: Callable[[Tx], None] | None) -> None:
        super().__init__(runtime)
        self.change, self.check = change, check

    def while_it_lasts(self) -> Scope:
        return self  # so that the handles which it makes record their changes too

    def run(self, work: Callable[[Tx], T]) -> T:
        def recorded(tx: Tx) -> T:
            if self.check:
                self.check(tx)
            if (result := work(tx)) != 0:
                audit.record(tx, self.change)
            return result

        return super().run(recorded)
