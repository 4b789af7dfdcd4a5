"""The base of every route. Access is decided here, before any handler's own code, so none can forget it."""

from base64 import b64decode
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlparse

from flower.views import BaseHandler
from tornado.web import HTTPError

from beatstore.db.transaction import Tx
from beatstore.model import Key, errors
from celery_chains.flower.site import Site
from celery_chains.operations import requests
from celery_chains.operations.operator import Operator

T = TypeVar("T")

#: In a path, this stands for a name that is given in the query, since proxies and browsers rewrite "/" and "..".
IN_QUERY = "-"
NO_AUTHENTICATION = (
    "Flower has no authentication. Start it with --basic-auth or --auth, or set FLOWER_UNAUTHENTICATED_API=true."
)


class Guarded(BaseHandler):  # type: ignore[misc]
    #: The status when the store refuses a request whose fields are each valid.
    refusal_status = 400

    @property
    def site(self) -> Site:
        site: Site = self.settings["chains"]
        return site

    @property
    def trusted(self) -> bool:
        """Whether Flower checks who its callers are, or has been told that it need not."""
        options = self.application.options
        return bool(options.basic_auth or options.auth or self.unauthenticated_api)

    @cached_property
    def operator(self) -> Operator:
        via = "page" if self.request.headers.get("X-Chains-Page") else "api"
        return self.site.operators[self.trusted].acting_for(self._who(), via)

    def _who(self) -> str:
        if not self.writes:
            return ""
        if isinstance(self.current_user, str):
            return self.current_user
        if self.application.options.basic_auth:  # Flower has checked it
            return b64decode(self.request.headers["Authorization"].split()[1]).decode().partition(":")[0]
        return f"anonymous at {self.request.remote_ip}"

    @property
    def writes(self) -> bool:
        return self.request.method not in ("GET", "HEAD", "OPTIONS")

    def prepare(self) -> None:
        if not self.current_user:
            self.refuse_anonymous()
        elif self.writes:
            self._check_write()

    def refuse_anonymous(self) -> None:
        raise HTTPError(401, "Log in to Flower first.")

    def _check_write(self) -> None:
        if not self.trusted:
            raise HTTPError(401, NO_AUTHENTICATION)
        if self.application.options.read_only:
            raise HTTPError(403, "Flower is read-only, so nothing can be changed through it.")
        # Flower makes this check only when it has authentication. An open API needs it all the more.
        site, origin = (self.request.headers.get(name) for name in ("Sec-Fetch-Site", "Origin"))
        if site != "same-origin" if site else origin and urlparse(origin).netloc != self.request.host:
            raise HTTPError(403, "A request from another site cannot change anything.")

    async def ask(self, work: Callable[[], T]) -> T:
        return await self.site.ask(work, self.writes)

    async def read(self, work: Callable[[Tx], T]) -> T:
        return await self.ask(lambda: self.operator.read(work))

    def query(self) -> dict[str, str]:
        """The query as it was sent. Flower's and Tornado's own readers escape markup and drop control characters."""
        given = self.request.query_arguments.items()
        return {name: self.decode_argument(values[-1], name) for name, values in given if values[-1]}

    def parts(self, **in_path: str) -> dict[str, str]:
        query = self.query()
        return {name: query.get(name, part) if part == IN_QUERY else part for name, part in in_path.items()}

    def key(self, group: str, name: str) -> Key:
        return requests.Address.of(self.parts(group=group, name=name)).key

    def id(self, id: str) -> str:
        return requests.Id.of(self.parts(id=id)).id

    def filters(self) -> dict[str, str]:
        return {name: value for name, value in self.query().items() if self.path_kwargs.get(name) != IN_QUERY}

    def log_exception(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, errors.ChainsError):
            super().log_exception(kind, error, traceback)

    def failure(self, error: errors.ChainsError) -> tuple[int, str]:
        """The status and the words for one of our errors."""
        if isinstance(error, errors.StoreUnavailable | errors.SchemaMismatch | errors.InvalidSettings):
            return 503, str(error) if self.trusted else "The store is unavailable. Run doctor to see why."
        if isinstance(error, errors.NotFound) and not isinstance(error, errors.ParentNotFound):
            return 404, str(error)
        if isinstance(error, errors.AlreadyExists | requests.Changed):
            return 409, str(error)
        return 400 if isinstance(error, requests.BadField) else self.refusal_status, str(error)
