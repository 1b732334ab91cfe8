"""Checks the joint reap of rows, transcripts and mailboxes."""

from types import SimpleNamespace

from pytest_sema.conformance.machines.claim_atomicity import parked_clauses as clauses
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import Checker, Operation, ReplicaCluster
from pytest_sema.conformance.machines.registry.entities import Agent
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.operations import (
    DEFAULT_POLICY,
    POLICIES,
    get_reap_time,
)
from pytest_sema.conformance.machines.registry.store_model import (
    TERMINAL_STATUSES,
    RowChange,
    format_row,
    get_claim_state,
)
from pytest_sema.conformance.machines.registry.transitions import is_presumed_death
from pytest_sema.conformance.values import Record


class ReapChecker(Checker):
    """A reap changes only the rows that its policy selects, and releases resources last."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        self._released: set[tuple[str, str]] = set()
        cluster.registry_arguments.update(
            sessions=SimpleNamespace(
                release=self._release_transcript, list_placed=cluster.transcripts.list_placed
            ),
            mailbox=SimpleNamespace(drop=self._drop_mailbox),
        )

    async def _release_transcript(self, session_id: str) -> None:
        await self.cluster.transcripts.release(session_id)
        for agent in self.cluster.agents.values():
            if agent.session_id == session_id:
                self._record_release(agent, "transcript")

    async def _drop_mailbox(self, scope: str, handle: str) -> None:
        self._record_release(self.cluster.agents[handle], "mailbox")

    def _record_release(self, agent: Agent, resource: str) -> None:
        self._released.add((agent.id, resource))
        # A delayed first put may commit after a reap has found no row.
        if not agent.spawned_with_fault:
            row = self.model.rows.get(agent.id)
            with self.cluster.defer_failures():
                self.expect(
                    clauses.DELETE_BEFORE_RELEASE,
                    row is None,
                    f"the {resource} to be released only after its row is deleted",
                    f"a release, with {format_row(row)}",
                )

    def _list_active_policies(self, replica: int) -> list[tuple[int, dict[str, int]]]:
        """The `now` and the policy of each reap in flight on `replica`."""
        return [
            (get_reap_time(reap), POLICIES[reap.args.get("policy", DEFAULT_POLICY)])
            for reap in self.cluster.list_in_flight(operations.reap_scope, replica)
        ]

    @on(Event.ROW_CHANGE)
    def check_failed_row_is_stale(self, agent: Agent, change: RowChange) -> None:
        if not is_presumed_death(self.cluster, change):
            return
        is_stale = any(
            change.old["updatedAt"] < now - policy["stale_running_max_age_ms"]
            for now, policy in self._list_active_policies(change.replica)
            if "stale_running_max_age_ms" in policy
        )
        # The owner's lane may be writing the failure of a run that parked during an outage.
        is_owner = change.old["writerId"] == self.cluster.replicas[change.replica].writer_id
        expected = "only a row older than stale_running_max_age_ms to be failed"
        self.expect(clauses.REAP_ONLY_FINISHED, is_stale or is_owner, expected, str(change))

    @on(Event.ROW_DELETE)
    def check_deleted_row_is_selected(self, replica: int, row: Record) -> None:
        is_selected = row["status"] in TERMINAL_STATUSES and any(
            "keep" in policy or row.get("endedAt", 0) < now - policy.get("max_age_ms", now)
            for now, policy in self._list_active_policies(replica)
        )
        self.expect(
            clauses.REAP_ONLY_FINISHED,
            is_selected or self.cluster.agents[row["handle"]].is_recreated,
            "only a finished row that a policy selects to be deleted",
            f"replica {replica} deleted {format_row(row)}",
        )

    @on(Event.FAULT_FREE_RETURN, operations.reap_scope)
    def check_resources_are_released(self, operation: Operation) -> None:
        for agent_id, row in operation.rows.items():
            if agent_id not in self.model.rows and "sessionId" in row:
                for resource in ("transcript", "mailbox"):
                    self.expect(
                        clauses.DELETE_BEFORE_RELEASE,
                        (agent_id, resource) in self._released,
                        f"the {resource} of a deleted row to be released",
                        "no release",
                    )

    @on(Event.FAULT_FREE_RETURN, operations.reap_scope)
    def check_empty_policy_changes_nothing(self, operation: Operation) -> None:
        if operation.args.get("policy") == "none":
            is_unchanged = all(
                get_claim_state(self.model.rows.get(agent_id)) == get_claim_state(row)
                for agent_id, row in operation.rows.items()
            )
            expected = "no change without a policy"
            self.expect(clauses.REAP_ONLY_FINISHED, is_unchanged, expected, operation.result)
