"""Merging the items' results into one verdict per store."""

import attrs
import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.api import make_verdict
from pytest_sema.conformance.checks.costs import MethodCost
from pytest_sema.conformance.checks.store_coverage import Arcs, merge_arcs
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.items import ItemResult


@attrs.define
class SessionResults:
    """`verdicts` and `costs` are keyed by store label. `arcs` is shared, as files may be."""

    _config: pytest.Config
    verdicts: dict[str, Verdict] = attrs.Factory(dict)
    arcs: Arcs = attrs.Factory(dict)
    costs: dict[str, list[MethodCost]] = attrs.Factory(dict)
    # Keyed by first line: workers may each append a different symptom of one outage.
    usage_errors: dict[str, str] = attrs.Factory(dict)

    def add_result(self, result: ItemResult) -> list[Failure]:
        """Return the failures that are neither duplicates nor listed in `xfail`."""
        check_result, config = result.check_result, get_plugin_config(self._config)
        if message := result.usage_error or check_result.outage:
            self.usage_errors.setdefault(message.splitlines()[0], message)
        if result.usage_error:
            return []
        if result.label not in self.verdicts:
            # A replay runs one case, so it cannot meet any requirement.
            require = [] if config.replay else config.require
            contract = config.get_contract(check_result.kind)
            self.verdicts[result.label] = make_verdict(
                result.label, contract, config.settings, require
            )
        if result.costs:
            self.costs[result.label] = result.costs
        merge_arcs(self.arcs, result.arcs)
        verdict = self.verdicts[result.label]
        return [f for f in verdict.add_result(check_result) if f.clause not in verdict.xfail]

    @property
    def unexpected_passes(self) -> list[str]:
        """The clauses in `xfail` that no store violated."""
        verdicts = self.verdicts.values()
        violated = {failure.clause for verdict in verdicts for failure in verdict.total.failures}
        return sorted({*verdict.unexpected_passes for verdict in verdicts} - violated)
