"""Celery's apps, and the lazy objects that stand for apps and tasks."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

from celery import _state, signals
from celery.local import Proxy


def is_lazy(given: object) -> bool:
    return issubclass(type(given), Proxy)  # isinstance would wake it


def behind(given: Any) -> Any:
    """The app or task that a lazy one stands for."""
    return given._get_current_object() if is_lazy(given) else given


@contextlib.contextmanager
def as_current(app: Any) -> Iterator[None]:
    """Make this the thread's current app, and afterwards the one before, even if there was none."""
    before = _state._tls.current_app  # type: ignore[attr-defined]
    app.set_current()
    try:
        yield
    finally:
        _state._set_current_app(before)  # type: ignore[attr-defined]


def intercept(owner: Any, method: str, by: Callable[..., Any]) -> None:
    """Send one object's calls of a method to `by(usual, ...)`. A second call changes nothing."""

    def of_its_class(*args: Any, **options: Any) -> Any:
        return getattr(type(owner), method)(owner, *args, **options)  # looked up late, since tracing tools patch it

    if (method, by) not in (known := vars(owner).setdefault("_chains_intercepts", set())):
        known.add((method, by))
        vars(owner)[method] = functools.partial(by, vars(owner).get(method, of_its_class))


def send_task_is_from(app: Any, packages: Container[str]) -> bool:
    return all(kind.__module__.partition(".")[0] in packages for kind in type(app).__mro__ if "send_task" in vars(kind))


def publish_receivers(task: str, but: Container[str]) -> list[Callable[..., Any]]:
    """The receivers of `before_task_publish` that hear of this task, other than those from some packages."""
    signal: Any = signals.before_task_publish
    found = signal._live_receivers(task) if signal.receivers else ()
    return [each for each in found if (getattr(each, "__module__", None) or "").partition(".")[0] not in but]


def forget_result(backend: Any, id: str) -> None:
    """Celery's `forget` leaves the copy that this process kept when it read the state, which a `get()` would take."""
    with contextlib.suppress(NotImplementedError):  # from `rpc://` before Celery 5.7, once its cache is cleared
        backend.forget(id)
    if kept := backend._pending_messages.pop(id, None):
        backend._pending_messages.total -= len(kept)


def skip_result_subscription(backend: Any, when: Callable[[], bool]) -> None:
    """Keep Celery from subscribing to the results of what it sends. A second call changes nothing."""
    for method in ("on_task_call", "add_pending_result"):
        intercept(backend, method, _unless(when))


@functools.cache
def _unless(when: Callable[[], bool]) -> Callable[..., Any]:
    return lambda usual, *args, **options: None if when() else usual(*args, **options)


@contextlib.contextmanager
def standing_in(app: Any, now: Callable[[], Any], producer: Any, backend: Any) -> Iterator[None]:
    """Give the app another clock, producer and result backend for the length of the block."""
    from unittest import mock  # slow to import, and only tests get here

    with mock.patch.multiple(
        app,
        now=now,
        producer_or_acquire=lambda given=None, **_: contextlib.nullcontext(given or producer),
        _backend_cache=backend,
    ):
        yield
