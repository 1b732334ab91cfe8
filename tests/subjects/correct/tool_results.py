"""Correct tool-result stores that vary the behaviour that the contract leaves unspecified."""

import asyncio
import re

from tests.subjects.correct.common import create_exclusively, hash_names, read_json


class LinkedToolResults:
    """Refuses any ref that it need not accept."""

    def __init__(self, path):
        self.path = path

    def _get_path(self, ref):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", ref):
            raise ValueError(f"{ref!r} is not a ref")
        return self.path / hash_names(ref)

    def put(self, ref, text):
        create_exclusively(self._get_path(ref), text)

    def get(self, ref):
        return read_json(self._get_path(ref))


class AsyncChunkedToolResults:
    """Uploads in chunks and then names the upload, so the first put to finish is stored."""

    def __init__(self):
        self.uploads = {}

    async def put(self, ref, text):
        chunks = []
        for start in range(0, len(text), 4096):
            await asyncio.sleep(0)
            chunks.append(text[start : start + 4096])
        self.uploads.setdefault(ref, chunks)
        await asyncio.sleep(0)

    async def get(self, ref):
        chunks = self.uploads.get(ref)
        await asyncio.sleep(0)
        return None if chunks is None else "".join(chunks)
