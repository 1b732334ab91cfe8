"""Registers the exports of `stores.mjs`."""

from tests.support.faults import register_javascript_fault

register_javascript_fault("SortsOrdinalsAsText", "journal.load.ascending")
register_javascript_fault("MeasuresInCodeUnits", "journal.oversize.skipped")
register_javascript_fault("AwaitsBetweenCheckAndSet", "journal.claim.atomic")
register_javascript_fault("takesTheLifetimeForSeconds", "journal.claim.expires")
register_javascript_fault("SpreadsForACopy", "runs.alias.arguments")
register_javascript_fault("ReturnsItsOwnRow", "runs.alias.results")
register_javascript_fault("TakesLimitZeroForNone", "runs.numbers.zero-is-a-value")
register_javascript_fault("ForgetsToAwaitPut", "runs.put.create-once")
register_javascript_fault("ThrowsWithoutACode", "runs.put.create-once")
register_javascript_fault("RevivesDates", "runs.list.summary")
register_javascript_fault("TakesAKeyForAValue", "runs.payload.optional-none")
register_javascript_fault("SleepsInsideASweep", "runs.reap.atomic")
register_javascript_fault(
    "ObjectAsAMap", "tool_results.ids.distinct", check="tool_results.ids.accepted"
)
register_javascript_fault("TakesEmptyTextForNone", "tool_results.put.empty-text")
register_javascript_fault("GoesThroughABuffer", "tool_results.payload.nul-and-surrogates")
register_javascript_fault("NeverSettles", "tool_results.call.returns", timeout=2)
register_javascript_fault("ExistsSyncThenRenames", "tool_results.process.atomic")
register_javascript_fault("WritesInPlace", "tool_results.race.whole-reads")
register_javascript_fault("ReadsModifiesAndWritesOneFile", "tool_results.put.atomic")
register_javascript_fault("AppendsToALog", "tool_results.crash.rows-whole")
register_javascript_fault("defaultsToSeconds", "journal.claim.default-lifetime")
register_javascript_fault("ForgetsToCloseAFile", "tool_results.volume.resources-bounded")
register_javascript_fault("AssignsTheRevToItsArgument", "runs.call.arguments-unchanged")
register_javascript_fault("DecodesEachChunk", "tool_results.volume.large-values")
