"""Correct checkpoint stores that vary the behaviour that the contract leaves unspecified."""

import asyncio
import json

from tests.subjects.correct.common import ConflictError, create_exclusively, hash_names, read_json


class LinkedCheckpoints:
    """Takes no lock: a checkpoint and its outcome are two files, each created once."""

    def __init__(self, path):
        self.path = path

    def _get_path(self, token, part):
        return self.path / f"{hash_names(token)}.{part}"

    def put(self, token, checkpoint):
        if not create_exclusively(self._get_path(token, "checkpoint"), checkpoint):
            raise ConflictError("checkpoint.already_exists")

    def get(self, token):
        checkpoint = read_json(self._get_path(token, "checkpoint"))
        return checkpoint and checkpoint | (read_json(self._get_path(token, "outcome")) or {})

    def _decide(self, token, scope, **outcome):
        checkpoint = read_json(self._get_path(token, "checkpoint"))
        is_in_scope = checkpoint is not None and checkpoint["scope"] == scope
        return is_in_scope and create_exclusively(self._get_path(token, "outcome"), outcome)

    def resolve(self, token, scope, decision):
        return self._decide(token, scope, status="resolved", decision=decision)

    def expire(self, token, scope):
        return self._decide(token, scope, status="expired")

    def list_by_scope(self, scope):
        files = [
            file
            for file in self.path.iterdir()
            if file.suffix == ".checkpoint" and not file.with_suffix(".outcome").exists()
        ]
        return [
            {"token": checkpoint["token"]}
            for checkpoint in map(read_json, files)
            if checkpoint["scope"] == scope
        ]


class AsyncCheckpoints:
    """Returns None for absent fields, and lists whole records, the last put first, one by one."""

    def __init__(self):
        self.rows = {}

    async def put(self, token, checkpoint):
        text = json.dumps(checkpoint)
        await asyncio.sleep(0)
        if token in self.rows:
            raise ConflictError("checkpoint.already_exists")
        self.rows[token] = text

    async def get(self, token):
        await asyncio.sleep(0)
        if token not in self.rows:
            return None
        checkpoint = json.loads(self.rows[token])
        state = {"repairBundle": None} | checkpoint["state"]
        return {"decision": None} | checkpoint | {"state": state}

    async def _decide(self, token, scope, **outcome):
        await asyncio.sleep(0)
        checkpoint = json.loads(self.rows.get(token, "{}"))
        succeeded = (checkpoint.get("scope"), checkpoint.get("status")) == (scope, "pending")
        if succeeded:
            self.rows[token] = json.dumps(checkpoint | outcome)
        await asyncio.sleep(0)
        return succeeded

    async def resolve(self, token, scope, decision):
        return await self._decide(token, scope, status="resolved", decision=decision)

    async def expire(self, token, scope):
        return await self._decide(token, scope, status="expired", decision=None)

    async def list_by_scope(self, scope):
        checkpoints = [await self.get(token) for token in list(self.rows)[::-1]]
        return [
            checkpoint
            for checkpoint in checkpoints
            if (checkpoint["scope"], checkpoint["status"]) == (scope, "pending")
        ]
