import re

import attrs

from pytest_sema.reference.registry import RegistryConfig
from tests.support.paths import ROOT

MANUAL = (ROOT / "docs" / "registry.md").read_text(encoding="utf-8")


def test_the_first_example_prints_the_documented_output(capsys):
    code, expected = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", MANUAL, re.S).groups()
    exec(code, {})
    assert capsys.readouterr().out == expected


def test_the_manual_lists_every_default():
    for name, default in attrs.asdict(RegistryConfig()).items():
        assert f"| `{name}` | {default:,} |" in MANUAL
