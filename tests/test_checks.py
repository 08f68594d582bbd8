"""The project's own checks notice what they are there for."""

import check_includes
import pytest

from support.programs import tool


@pytest.mark.parametrize("name", ["common/loose.cpp", "data/audio/decode.h", "worker/main.cpp"])
def test_a_source_folder_without_a_rule_fails_the_include_check(name):
    [complaint] = check_includes.violations(name, "")
    assert complaint.startswith(f"{name}: its folder has no rule")


def test_an_include_against_the_rules_is_named():
    text = '#include "common/base/error.h"\n#include <ATen/ATen.h>\n'
    assert check_includes.violations("data/images/pack.cpp", text) == [
        "data/images/pack.cpp: data/images may not include ATen/ATen.h"
    ]


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_program_fails_under_ci_and_skips_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        tool("no-such-program")
    assert raised.type is outcome.Exception
