"""Whether the installed libraries are ones that this package works with."""

import importlib
import re
from typing import Any, NamedTuple

from beatstore.model.errors import InvalidSettings


class Library(NamedTuple):
    oldest: tuple[int, int]
    too_new: tuple[int, int]
    #: By module, the undocumented or patched names that we use. `Class()` stands for an instance.
    names: dict[str, str]

    @property
    def versions(self) -> str:
        """As pip writes a range."""
        return ">={}.{},<{}.{}".format(*self.oldest, *self.too_new)


LIBRARIES = {
    "celery": Library(
        (5, 5),
        (5, 8),
        {
            "celery": "Celery.send_task Celery.producer_or_acquire Celery._backend",
            "celery._state": "_tls.current_app _set_current_app",
            "celery.app.task": "Task.__trace__ Task._get_exec_options Task.on_replace Task.replace Task.start_strategy "
            "Task.Request Task.Strategy Task.signature_from_request",
            "celery.app.trace": "build_tracer trace_ok_t",
            "celery.backends.base": "Backend.on_task_call BaseBackend.add_pending_result",
            "celery.bootsteps": "Blueprint().on_stopped",
            "celery.canvas": "Signature._type",
            "celery.concurrency.base": "BasePool.terminate_job",
            "celery.local": "Proxy._get_current_object",
            "celery.schedules": "crontab()._orig_minute crontab()._orig_hour",
            "celery.utils.dispatch": "Signal._live_receivers",
            "celery.worker.request": "Request._already_revoked Request._already_cancelled Request.on_success "
            "Request.request_dict Request.worker_pid Request._context",
            "celery.worker.consumer": "Consumer.update_strategies Consumer.create_task_handler "
            "Consumer.on_unknown_task Consumer.call_soon",
            "celery.worker.state": "requests reserved_requests active_requests revoked should_terminate task_ready "
            "should_stop all_total_count",
        },
    ),
    "kombu": Library(
        (5, 5),
        (5, 8),
        {
            "kombu": "Connection.declared_entities Producer.maybe_declare",
            "kombu.transport.virtual": "Channel._size QoS._delivered QoS.ack QoS.reject QoS.restore_unacked",
            "amqp": "Channel.basic_publish Channel.confirm_select",
        },
    ),
    "flower": Library(
        (2, 2), (2, 3), {"flower.app": "Flower.start_http_server", "flower.views": "BaseHandler.unauthenticated_api"}
    ),
}


def require(*libraries: str) -> None:
    """Raise InvalidSettings unless each library is of a supported version and has every name that we use."""
    for name in libraries:
        library, version = LIBRARIES[name], importlib.import_module(name).__version__
        supported = library.oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < library.too_new
        missing = [
            f"{module}.{path}"
            for module, paths in library.names.items()
            for path in paths.split()
            if not _exists(module, path)
        ]
        if missing or not supported:
            lacks = f", which lacks {', '.join(missing)}" if missing else ""
            raise InvalidSettings(
                f"celery-chains does not work with {name} {version}{lacks}. It supports {name}{library.versions}. "
                f"Run: pip install --force-reinstall '{name}{library.versions}'"
            )


def require_or_exit(*libraries: str) -> None:
    """`require` for a process that is starting. It exits with the message, and no traceback."""
    try:
        require(*libraries)
    except InvalidSettings as error:
        raise SystemExit(str(error)) from None


def _exists(module: str, path: str) -> bool:
    try:
        found: Any = importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part.removesuffix("()"))
            found = found() if part.endswith("()") else found
    except (ImportError, AttributeError):
        return False
    return True
