"""A random workload on two replicas, with store calls that fail and are reordered."""

import asyncio
import itertools
import random

import pytest

from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.reference.registry import Outcome
from tests.reference.registry.harness import (
    HEARTBEAT_MS,
    PARENT_ACCESS,
    SCOPE,
    FaultQueue,
    RegistryHarness,
    drain_event_loop,
    with_harness,
)


class RandomFaults(FaultQueue):
    """Delays and fails store calls at random, at the `fault_rate` of `workload`."""

    def __init__(self, workload):
        super().__init__()
        self.workload = workload

    async def run_hook(self, hook, phase):
        rng, fault_rate = self.workload.rng, self.workload.fault_rate
        for _ in range(rng.choice([0, 0, 1, 5, 25]) if fault_rate else 0):
            await asyncio.sleep(0)
        if rng.random() < fault_rate:
            raise InjectedError(f"injected {phase} the commit")


class RandomWorkload:
    def __init__(self, harness, seed):
        self.harness, self.rng = harness, random.Random(seed)
        self.fault_rate = 0
        self.history, self.cycles_won, self.consumed_tokens = [], [], set()
        self.tokens = map("t{}".format, itertools.count())
        self.store_update, harness.agents.update = harness.agents.update, self.update_and_check
        self.violations = []
        config = {"store_attempts": 2, "max_redrives": 999, "orphan_grace_ms": 0}
        self.replicas = [
            harness.create_replica(faults=RandomFaults(self), **config) for _ in range(2)
        ]

    def update_and_check(self, agent, scope, new, *, expect_rev):
        old = self.harness.get_row(agent)
        if not self.store_update(agent, scope, new, expect_rev=expect_rev):
            return False
        self.history.append(new)
        epoch_increment = new["writerEpoch"] - old["writerEpoch"]
        completion_id = old.get("completionId")
        invariants = {
            "epochs rise by one": epoch_increment in (0, 1),
            "an epoch has one writer": epoch_increment or new["writerId"] == old["writerId"],
            "seq never falls": new["seq"] >= old["seq"],
            "the first terminal wins": epoch_increment
            or completion_id in (None, new.get("completionId")),
            "a consumed token is never reused": new.get("checkpointToken")
            not in self.consumed_tokens,
        }
        self.violations += [
            (name, old, new) for name, is_satisfied in invariants.items() if not is_satisfied
        ]
        if old["status"] == "parked" and new["status"] != "parked":
            self.consumed_tokens.add(old["checkpointToken"])
        return True

    async def settle_agent(self, registry, agent):
        if (view := registry.get(agent)) and view.status == "running":
            registry.settle(agent, Outcome("completed", result=registry.writer_id), view.cycle)

    async def park_agent(self, registry, agent):
        registry.park(agent, self.harness.put_checkpoint(agent, next(self.tokens)))

    async def write_field(self, registry, agent):
        registry.write(agent, {"note": self.rng.random()})

    async def revive_agent(self, registry, agent):
        if (await registry.revive_stored(agent, PARENT_ACCESS)).ok:
            self.cycles_won.append((agent, registry.get(agent).seq))

    async def resume_agent(self, registry, agent):
        if not (claim := await registry.claim_parked(agent, PARENT_ACCESS)).ok:
            return
        ticket = claim.ticket
        if (
            registry.adopt_parked(ticket.row) is not None
            and self.rng.random() < 0.8
            and self.harness.checkpoints.resolve(ticket.checkpoint_token, SCOPE, {})
            and await registry.consume_parked(ticket)
        ):
            self.cycles_won.append((agent, ticket.row["seq"] + 1))
            registry.finalize_resume(agent)
        else:
            await registry.rollback_claim(ticket)

    async def stop_agent(self, registry, agent):
        await registry.stop(agent, PARENT_ACCESS)

    async def run_sweeps(self, registry, agent):
        self.harness.clock.advance(self.rng.choice([1, HEARTBEAT_MS]))
        await registry.reconcile_parked(SCOPE, stale_claim_max_age_ms=HEARTBEAT_MS)
        keep = 0 if self.rng.random() < 0.05 else None
        await registry.reap(SCOPE, keep=keep, stale_running_max_age_ms=0)
        registry.collect_terminal()

    async def run_operations(self, step_count=80):
        self.agents = [await self.harness.spawn_running(registry) for registry in self.replicas]
        self.fault_rate = self.rng.choice([0.001, 0.1, 0.3])
        operations = [self.settle_agent, self.write_field, self.stop_agent, self.run_sweeps]
        operations += [self.park_agent, self.revive_agent, self.resume_agent] * 2
        async with asyncio.TaskGroup() as task_group:
            for _ in range(step_count):
                target = self.rng.choice(self.replicas), self.rng.choice(self.agents)
                task_group.create_task(self.rng.choice(operations)(*target))
                for _ in range(self.rng.choice([0, 3, 40])):
                    await asyncio.sleep(0)
        self.fault_rate = 0
        for registry in self.replicas:
            await registry.flush()
        await self.harness.advance_clock(2 * HEARTBEAT_MS)
        for registry in self.replicas:
            await registry.reconcile_parked(SCOPE, stale_claim_max_age_ms=0)
        await drain_event_loop()


@pytest.mark.parametrize("seed", range(20))
@with_harness
async def test_the_invariants_hold_and_the_replicas_converge(harness, seed):
    workload = RandomWorkload(harness, seed)
    await workload.run_operations()
    assert workload.violations == []
    assert len(set(workload.cycles_won)) == len(workload.cycles_won)
    for agent in workload.agents:
        if (row := harness.get_row(agent)) is None:
            continue
        assert await harness.sessions.read(f"s-{agent}") == []
        if row["status"] == "parked":
            assert harness.checkpoints.get(row["checkpointToken"])["status"] == "pending"
        for registry in workload.replicas:
            local_row = registry.get(agent) and registry.get(agent).row
            is_owner = local_row and all(
                local_row[key] == row[key] for key in ("writerId", "writerEpoch")
            )
            if is_owner and registry.writer_id == row["writerId"] and registry.is_armed(agent):
                live, stored = [
                    await replica.poll(agent, PARENT_ACCESS)
                    for replica in (registry, harness.create_replica())
                ]
                assert live.details == stored.details


def test_the_same_seed_gives_the_same_writes():
    async def record_history():
        workload = RandomWorkload(RegistryHarness(), 1)
        await workload.run_operations()
        return workload.history

    first = asyncio.run(record_history())
    assert len(first) > 10
    assert first == asyncio.run(record_history())
