import doctest
from pathlib import Path


def test_the_manuals_examples_run_as_shown():
    result = doctest.testfile(
        str(Path(__file__).parents[2] / "docs/spaces.md"), module_relative=False, encoding="utf-8"
    )
    assert result.attempted and not result.failed
