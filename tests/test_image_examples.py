"""The examples in examples/flags, on published models."""

import json
import subprocess
import sys

import pytest

from support.programs import ROOT, hone

EXAMPLES = ROOT / "examples" / "flags"


@pytest.fixture
def answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, EXAMPLES / "draw_flags.py"], check=True)
    return (tmp_path / "out/flags/answers.txt").read_text().splitlines()


def count_right(result, answers):
    given = (result / "generated_predictions.txt").read_text().splitlines()
    return sum(one.strip() == other for one, other in zip(given, answers, strict=True))


@pytest.mark.long
def test_smolvlm_learns_to_read_signal_flags(tmp_path, answers):
    keys = dict(
        model="HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False, max_new_tokens=12
    )
    before = hone("generate", "--json", messages="out/flags/test.jsonl", **keys).stdout.splitlines()
    assert not any(
        name[:-1] in json.loads(line)["text"] for line, name in zip(before, answers, strict=True)
    )
    hone("run", EXAMPLES / "smolvlm.yaml", output_dir="out/smolvlm")
    assert count_right(tmp_path / "out/smolvlm", answers) >= len(answers) - 1


@pytest.mark.long
def test_a_small_cambrian_learns_them_through_both_stages(tmp_path, answers):
    for stage in ("cambrian-1", "cambrian-2"):
        hone("run", EXAMPLES / f"{stage}.yaml", output_dir=f"out/{stage}")
    assert count_right(tmp_path / "out/cambrian-2", answers) >= len(answers) - 1
