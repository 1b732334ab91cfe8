"""A tool-result store to start from: pytest --sema-store=tool_results=tool_results.py:Store"""

import threading


class Store:
    def __init__(self):
        self.lock = threading.Lock()
        self.texts = {}

    def put(self, ref, text):
        with self.lock:
            self.texts.setdefault(ref, text)

    def get(self, ref):
        with self.lock:
            return self.texts.get(ref)
