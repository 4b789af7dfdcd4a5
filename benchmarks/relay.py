"""Loopback relays: one counts PostgreSQL's round trips and commits from its replies, and one puts a server far away."""

import functools
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import sqlalchemy as sa

_WRITES = (b"INSERT", b"UPDATE", b"DELETE", b"COMMIT")


@contextmanager
def counting_relay(store_url):
    """Yields the URL to connect to, and a list that gains "round trips" or "commits" for each."""
    counts, url = [], sa.make_url(store_url).update_query_dict({"sslmode": "disable", "gssencmode": "disable"})
    with _relay(url, _pass_on, functools.partial(_count_replies, counts=counts)) as relayed:
        yield relayed, counts


def delaying_relay(url, seconds):
    """Yields the URL to connect to. What passes either way waits at least that long."""
    return _relay(sa.make_url(url), *[functools.partial(_pass_on, seconds=seconds)] * 2)


@contextmanager
def _relay(url, to_server, to_client):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection((url.host, url.port or 5432)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=to_server, args=(self.request, server), daemon=True).start()
                to_client(server, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield url.set(host="127.0.0.1", port=relay.server_address[1]).render_as_string(hide_password=False)
        finally:
            relay.shutdown()


def _pass_on(source, target, seconds=0):
    with suppress(OSError):
        while data := source.recv(65536):
            if seconds:
                time.sleep(seconds)
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _count_replies(server, client, counts):
    """ReadyForQuery ends a round trip. It is a commit if it leaves no transaction open after a write or a COMMIT."""
    unread, wrote = bytearray(), False
    while data := server.recv(65536):
        client.sendall(data)
        unread += data
        while len(unread) >= 5 and len(unread) >= (end := 1 + int.from_bytes(unread[1:5])):
            kind, body = unread[:1], unread[5:end]
            del unread[:end]
            if kind == b"C":
                wrote = body.startswith(_WRITES) or (wrote and not body.startswith(b"ROLLBACK"))
            elif kind == b"Z":
                counts.append("round trips")
                if body == b"I" and wrote:
                    counts.append("commits")
                    wrote = False
