"""The crash checks do not read a store's whole files at each point."""

from pytest_sema import check_store
from tests.subjects.correct.unusual import WithSparseFile


def test_a_store_with_a_sparse_file_passes_the_crash_check():
    clause = "tool_results.crash.rows-whole"
    verdict = check_store(WithSparseFile, "tool_results", only=[clause], profile="quick")
    assert verdict.clauses[clause].status == "held"
