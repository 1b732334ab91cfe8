"""Correct stores that recover from a dead lock holder, and from a cancelled request."""

import asyncio
import contextlib
import json
import os
import socket
import threading
import time

from tests.subjects.baseline.common import flock_path
from tests.subjects.baseline.rows import FileRows, ToolResults


class PidFileResults(FileRows, ToolResults):
    """The mutex is a symbolic link to its holder's process id."""

    def __init__(self, path):
        super().__init__(path)
        self.lock_path = path / "lock"

    @contextlib.contextmanager
    def acquire_lock(self):
        while True:
            try:
                os.symlink(str(os.getpid()), self.lock_path)
                break
            except FileExistsError:
                self.break_stale_lock()
                time.sleep(0.001)
        try:
            yield
        finally:
            self.lock_path.unlink(missing_ok=True)

    def break_stale_lock(self):
        with flock_path(self.path):
            holder = self.read_holder()
            if self.is_dead(holder) and self.read_holder() == holder:
                self.lock_path.unlink()

    def read_holder(self):
        with contextlib.suppress(FileNotFoundError):
            return int(os.readlink(self.lock_path))

    def is_dead(self, pid):
        try:
            os.kill(pid or os.getpid(), 0)
        except ProcessLookupError:
            return True
        return False


class SocketResults:
    """An async client, with a connection pool, of a server thread that answers JSON lines."""

    def __init__(self):
        self.server = ToolResults()
        self.idle_connections = []

    def serve_connection(self, connection):
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile() as lines:
            for method, *args in map(json.loads, lines):
                reply = json.dumps(getattr(self.server, method)(*args))
                connection.sendall(f"{reply}\n".encode())

    def connect(self):
        client, server = socket.socketpair()
        client.setblocking(False)
        threading.Thread(target=self.serve_connection, args=[server], daemon=True).start()
        return client

    async def send_request(self, *request):
        loop = asyncio.get_running_loop()
        connection = self.idle_connections.pop() if self.idle_connections else self.connect()
        reply = b""
        try:
            await loop.sock_sendall(connection, f"{json.dumps(request)}\n".encode())
            while not reply.endswith(b"\n"):
                reply += await self.receive(connection)
        except BaseException:
            self.discard_connection(connection)
            raise
        self.idle_connections.append(connection)
        return json.loads(reply)

    async def receive(self, connection):
        """Always suspends, and consumes the data before the caller resumes."""
        loop = asyncio.get_running_loop()
        received = loop.create_future()
        loop.add_reader(
            connection, lambda: received.done() or received.set_result(connection.recv(65536))
        )
        try:
            return await received
        finally:
            loop.remove_reader(connection)

    def discard_connection(self, connection):
        connection.close()

    async def put(self, ref, text):
        await self.send_request("put", ref, text)

    async def get(self, ref):
        return await self.send_request("get", ref)

    def close(self):
        for connection in self.idle_connections:
            connection.close()
