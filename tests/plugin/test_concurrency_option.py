import pytest


@pytest.mark.parametrize("value", ["0", "many"])
def test_invalid_concurrency_is_a_usage_error(run, value):
    result = run("--sema-store=stores:Journal", f"--sema-concurrency={value}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "concurrency is" in result.text
