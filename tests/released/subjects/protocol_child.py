"""A child program for protocol version 1, with the `watch` feature.

`protocol_child.py INTERFACE` serves a reference store, and logs requests to `requests.jsonl`.
`protocol_child.py racy` serves tool results whose `put` is not atomic.
"""

import json
import queue
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from pytest_sema import reference

KEYWORDS = {
    "rev": "expect_rev",
    "status": "status",
    "limit": "limit",
    "session": "session",
    "keep": "keep",
    "maxAgeMs": "max_age_ms",
    "staleRunningMaxAgeMs": "stale_running_max_age_ms",
    "sourceRunId": "source_run_id",
    "newRunId": "new_run_id",
    "scope": "scope",
}
METHODS = {
    "resumeClaim": "resume_claim",
    "releaseResumeClaim": "release_resume_claim",
    "listByScope": "list_by_scope",
    "deleteIf": "delete_if",
}
# The index in `args` of a method's keyword object.
KEYWORD_INDEXES = {
    "resumeClaim": 0,
    "releaseResumeClaim": 0,
    "listByScope": 1,
    "reap": 2,
    "deleteIf": 2,
    "update": 3,
}
MODE = sys.argv[1]
stores, resume_queues, output_lock = {}, {}, threading.Lock()


def send_message(message):
    with output_lock:
        print(json.dumps(message), flush=True)


class Watch:
    def __init__(self, request):
        self.request_id, self.options = request["id"], request.get("watch")
        self.trail, self.counts, self.start_time = [], Counter(), time.monotonic()

    def pass_point(self):
        """Report the line after the caller's."""
        if self.options is None:
            return
        at = f"protocol_child.py:{sys._getframe(1).f_lineno + 1}"
        self.counts[at] += 1
        point = [at, self.counts[at], __file__, time.monotonic() - self.start_time]
        self.trail.append(point)
        stops = self.options["stops"]
        if stops is None or point[:2] in stops or ["*", len(self.trail)] in stops:
            resumed = resume_queues[self.request_id] = queue.SimpleQueue()
            send_message({"id": self.request_id, "paused": point})
            resumed.get()


def call_racy_store(texts, method, args, watch):
    if method == "get":
        return texts.get(args[0])
    if args[0] not in texts:
        watch.pass_point()
        texts[args[0]] = args[1]
    return None


def call_reference_store(store, method, args):
    index = KEYWORD_INDEXES.get(method, len(args))
    keywords = {KEYWORDS[key]: value for group in args[index:] for key, value in group.items()}
    name = METHODS.get(method, method)
    return None if name == "locator" else getattr(store, name)(*args[:index], **keywords)


def get_result(request, watch):
    match request:
        case {"op": "open", "handle": handle, "arguments": {"path": str(), "namespace": str()}}:
            is_racy = MODE == "racy"
            stores[handle] = {} if is_racy else getattr(reference, f"InMemory{MODE}Store")()
            return None
        case {"op": "close", "handle": handle, "destroy": bool()}:
            stores.pop(handle, None)
            return None
        case {"op": "call", "handle": handle, "method": method, "args": args}:
            if MODE == "racy":
                return call_racy_store(stores[handle], method, args, watch)
            return call_reference_store(stores[handle], method, args)
    raise ValueError(f"not a request of protocol version 1: {request}")


def answer_request(request):
    watch = Watch(request)
    try:
        reply = {"result": get_result(request, watch)}
    except Exception as error:
        reply = {"error": {"message": repr(error), "code": getattr(error, "code", "unknown")}}
    if watch.options and watch.options["record"]:
        reply["trail"] = watch.trail
    send_message({"id": request["id"], **reply})


send_message({"hello": 1, "features": ["watch"]})
with Path("requests.jsonl").open("a", buffering=1) as log_file:
    for line in sys.stdin:
        log_file.write(line)
        request = json.loads(line)
        if request["op"] == "resume":
            resume_queues.pop(request["id"]).put(None)
        else:
            threading.Thread(target=answer_request, args=[request], daemon=True).start()
