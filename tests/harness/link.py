"""A network link that a test can cut."""

import contextlib
import socket
import threading

from harness.support import MIB


class Link:
    """A relay to a local server that can be cut: it then refuses connections, or takes them and says nothing."""

    def __init__(self, target: int) -> None:
        self.target, self.port, self.is_silent = target, 0, False
        self.sockets: list[socket.socket] = []
        self.listen()

    def listen(self) -> None:
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self.port = listener.getsockname()[1]
        self.sockets.append(listener)
        threading.Thread(target=self.accept, args=[listener], daemon=True).start()

    def accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection(("127.0.0.1", self.target))]
                self.sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source: socket.socket, destination: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                if not self.is_silent:
                    destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self.sockets:
            with self.sockets.pop(0) as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self, silently: bool) -> None:
        self.is_silent = silently
        if not silently:
            self.close()

    def mend(self) -> None:
        self.close()
        self.is_silent = False
        self.listen()
