"""A loopback proxy in front of a server, whose open connections a test can silence or cut."""

import socket
import socketserver
import threading
from contextlib import suppress

from tests.support.servers import HOST


class Relay(socketserver.ThreadingTCPServer):
    """A context manager. `url` is the given one, with the relay in place of its server."""

    daemon_threads = True
    #: Whether a connection is silent from its start, and for good.
    silences_new = False

    def __init__(self, url):
        super().__init__((HOST, 0), None)
        address = url.partition("://")[2].partition("/")[0].rpartition("@")[2]
        host, _, port = address.partition(":")
        self.target = host, int(port or {"p": 5432, "m": 3306, "a": 5672}[url[0]])
        self.url = url.replace(address, f"{HOST}:{self.server_address[1]}")
        self._open, self._silent, self._abandoned = set(), set(), set()
        self.accepted = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.cut()
        self.server_close()

    def go_silent(self):
        """The connections that are open stay open and pass nothing on. New ones work."""
        self._silent |= self._open

    def close_abandoned(self):
        """Free the server of the silent connections whose clients have given up."""
        while self._abandoned:
            with suppress(OSError):
                self._abandoned.pop().shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, _):
        if self.silences_new:
            self._silent.add(client)
        self.accepted += 1
        with suppress(OSError), socket.create_connection(self.target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {client, server}
            replies = threading.Thread(target=self._pass_on, args=(server, client), daemon=True)
            replies.start()
            self._pass_on(client, server)
            if client in self._silent:
                self._abandoned.add(server)
            replies.join()
            self._open -= {client, server}

    def _pass_on(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silent:
                    target.sendall(data)
            if source not in self._silent:
                target.shutdown(socket.SHUT_RDWR)
