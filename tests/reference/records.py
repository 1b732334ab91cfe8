"""Small valid records, and a helper that runs calls concurrently."""

import threading
from concurrent.futures import ThreadPoolExecutor

EDGE_CASE_TEXT = "nul\x00 high\ud83d é 😀 \\ud83d ' %s :scope {ns}"


def make_entry(call_key, text="done"):
    result = {"taskId": "t", "sessionId": "s", "status": "completed", "result": text, "stats": {}}
    return {"callKey": call_key, "result": result}


def make_claim(holder):
    return {"source_run_id": "source", "new_run_id": holder, "scope": "s"}


def make_checkpoint(token, **overrides):
    fields = {"scope": "s", "sessionId": "x", "status": "pending", "createdAt": 1, "state": {}}
    return {"token": token, **fields, **overrides}


def make_agent(handle, status, **overrides):
    fields = {"createdAt": 1, "updatedAt": 1, "seq": 1, "writerId": "w", "writerEpoch": 0}
    return {"handle": handle, "scope": "s", "status": status, **fields, **overrides}


def run_concurrently(call, arguments):
    barrier = threading.Barrier(len(arguments))

    def call_after_barrier(argument):
        barrier.wait()
        return call(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call_after_barrier, arguments))
