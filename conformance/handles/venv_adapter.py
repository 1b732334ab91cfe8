"""Serves a Python store of another virtual environment over the protocol of docs/protocol.md.

Run as `python -I venv_adapter.py METHODS MODULE:NAME REQUESTS_FD REPLIES_FD`. That environment has
its own Python version and may lack pytest-sema, so this imports only the standard library.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import inspect
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

_KIT_PARAMETERS = ("claim_ttl_ms", "max_result_bytes")


def _to_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda match: match[1].upper(), name)


def _to_snake_case(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: "_" + match[0].lower(), name)


def _list_members(value: object) -> dict[str, Any]:
    members = {}
    for name in dir(value):
        with contextlib.suppress(Exception):  # a property may raise
            if not name.startswith("_"):
                members[_to_camel_case(name)] = getattr(value, name)
    return members


def _list_methods(value: object) -> list[str]:
    return [name for name, member in _list_members(value).items() if callable(member)]


def _load_factory(target: str) -> tuple[Any, list[str]]:
    """Also returns the names of the attributes that lead from its result to the store."""
    module, _, name = target.partition(":")
    factory, names = importlib.import_module(module), name.split(".")
    while names and (not callable(factory) or callable(getattr(factory, names[0], None))):
        factory = getattr(factory, names.pop(0))
    return factory, names


class Server:
    """Requests run one at a time. The event loop runs only while a call is awaited."""

    def __init__(self, keyword_methods: dict[str, Any], target: str) -> None:
        self._keyword_methods = keyword_methods
        self._factory, self._attributes = _load_factory(target)
        self._loop = asyncio.new_event_loop()
        self._handles: dict[int, tuple[Any, Any, contextlib.ExitStack]] = {}
        self.times: dict[int, int | None] = {}

    def _resolve(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _build_backend(self, arguments: dict[str, Any], cleanup: contextlib.ExitStack) -> Any:
        async def call_in_loop() -> Any:
            return self._factory(**arguments)

        try:
            built = self._factory(**arguments)
        except RuntimeError as error:
            if "event loop" not in str(error):
                raise
            built = self._resolve(call_in_loop())
        if inspect.isgenerator(built):
            built = contextlib.contextmanager(lambda generator: generator)(built)
        elif inspect.isasyncgen(built):
            built = contextlib.asynccontextmanager(lambda generator: generator)(built)
        if hasattr(built, "__aenter__"):
            entered = self._resolve(built.__aenter__())
            cleanup.callback(lambda: self._resolve(built.__aexit__(None, None, None)))
        elif hasattr(built, "__enter__"):
            entered = cleanup.enter_context(built)
        else:
            entered = self._resolve(built)
            if close := getattr(entered, "aclose", getattr(entered, "close", None)):
                cleanup.callback(lambda: self._resolve(close()))
        return built if entered is None else entered

    def open(self, request: dict[str, Any]) -> Any:
        def read_clock() -> int:
            return self.times[request["handle"]] or time.time_ns() // 10**6

        given = {**request["arguments"], "clock": read_clock}
        given |= {name: given.get(_to_camel_case(name)) for name in _KIT_PARAMETERS}
        given["path"] = Path(given["path"])
        options = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}
        parameters = inspect.signature(self._factory, **options).parameters  # type: ignore[arg-type]
        arguments = {name: given[name] for name in parameters if name in given}
        with contextlib.ExitStack() as cleanup:
            backend = store = self._build_backend(arguments, cleanup)
            for name in self._attributes:
                store = getattr(store, name)
            self._handles[request["handle"]] = backend, store, cleanup.pop_all()
        if "describe" not in request:
            return None
        members = _list_members(store)
        declared = _list_members(backend) | members
        attributes = {name: declared[name] for name in request["describe"] if name in declared}
        attributes["$factory"] = {
            "attribute": ".".join(self._attributes) or None,
            "members": {name: _list_methods(value) for name, value in members.items()},
            "arguments": list(arguments),
        }
        methods = _list_methods(store) + ["destroy"] * hasattr(backend, "destroy")
        return {"methods": methods, "attributes": attributes}

    def call(self, request: dict[str, Any]) -> Any:
        args, keywords = request["args"], {}
        for *path, last in request.get("undefined", ()):
            record = args
            for key in path:
                record = record[key]
            record[last] = None
        positional_count, names = self._keyword_methods.get(request["method"], (len(args), {}))
        if len(args) > positional_count:
            keywords = {names[name]: value for name, value in args.pop().items()}
        method = getattr(self._handles[request["handle"]][1], _to_snake_case(request["method"]))
        return self._resolve(method(*args, **keywords))

    def close(self, request: dict[str, Any]) -> None:
        backend, store, cleanup = self._handles.pop(request["handle"])
        with cleanup:
            if request["destroy"]:
                self._resolve((backend if hasattr(backend, "destroy") else store).destroy())


def main() -> None:
    keyword_methods, target, requests_fd, replies_fd = sys.argv[1:]
    server = Server(json.loads(keyword_methods), target)
    with os.fdopen(int(requests_fd)) as requests, os.fdopen(int(replies_fd), "w") as replies:
        print(json.dumps({"hello": 1}), file=replies, flush=True)
        for request in map(json.loads, requests):
            server.times[request["handle"]] = request.get("now")
            try:
                result = getattr(server, request["op"])(request)
                reply = json.dumps({"id": request["id"], "result": result}, default=repr)
            except Exception as error:
                code = getattr(error, "code", None)
                fields = {
                    "message": f"{type(error).__name__}: {error}",
                    "code": code if isinstance(code, str) else None,
                    "stack": "".join(traceback.format_tb(error.__traceback__)[-3:]),
                }
                reply = json.dumps({"id": request["id"], "error": fields})
            print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main()
