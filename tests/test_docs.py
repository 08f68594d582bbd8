"""The docs' examples run, print what the docs show, and link to what exists."""

import os
import re
import shutil
import subprocess
import textwrap
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from support.models import SMOLLM, make_model, pretrained
from support.programs import BIN, ROOT, hone

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md"))),
]
FENCE = re.compile(r'^( *)```(\w*)(?: title="(.+?)")?\n(.*?)^\1```$', re.MULTILINE | re.DOTALL)
LANGUAGES = {"cmake", "console", "cpp", "csv", "json", "python", "sh", "text", "yaml"}


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks_of(page):
    found = FENCE.findall((ROOT / page).read_text())
    return [Block(language, title, textwrap.dedent(text)) for _, language, title, text in found]


def pages_with(language):
    return [page for page in PAGES if language in (block.language for block in blocks_of(page))]


def anchors_of(file):
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", file.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_fences_name_their_language_and_links_lead_somewhere(page):
    text = (ROOT / page).read_text()
    assert {block.language for block in blocks_of(page)} <= LANGUAGES
    assert "```" not in FENCE.sub("", text)
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_excerpts_are_in_their_files():
    excerpts = [block for page in PAGES for block in blocks_of(page) if "/" in block.title]
    assert excerpts
    for _, title, text in excerpts:
        assert " ".join(text.split()) in " ".join((ROOT / title).read_text().split()), title


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_that_need_other_machines_have_real_flags(page):
    script = "".join(block.text for block in blocks_of(page) if block.language == "sh")
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    keys = hone("keys").stdout
    command = r"(?:^|\(|&& )(hone(?:-server|-worker)?)((?: [a-z]+(?= |$)){0,2})([^&\n]*)"
    for program, words, rest in re.findall(command, script.replace("\\\n", ""), re.MULTILINE):
        usage = subprocess.check_output([BIN / program, *words.split(), "--help"], text=True)
        for flag in re.findall(r" --(\w+)", rest):
            assert f"--{flag}" in usage or f"`{flag}`" in keys, f"{program}{words} --{flag}"


def pattern_of(line):
    """Numbers and sizes may differ, and so may the widths of columns. `...` stands for anything."""
    parts = re.split(r"(\.\.\.|\d[\d.]*(?:e[-+]\d+)?(?: [KMG]?i?B\b)?|\s+)", line.strip())
    number = r"[\d.]+(e[-+]\d+)?( [KMG]?i?B)?"
    return "".join(
        ".*"
        if part == "..."
        else r"\s+"
        if part.isspace()
        else number
        if index % 2
        else re.escape(part)
        for index, part in enumerate(parts)
    )


def assert_shows(output, shown):
    lines = iter(output.splitlines())
    for wanted in filter(lambda line: line.strip() not in ("", "..."), shown.splitlines()):
        pattern = re.compile(pattern_of(wanted))
        assert any(pattern.fullmatch(line.strip()) for line in lines), (
            f"{wanted}\nis not in\n{output}"
        )


def test_the_comparison_fails_on_other_words():
    assert_shows("a\nstep 12  loss 1e-05  3 B\nb", "step 1 loss 0.5 1.0 GiB\n...")
    for shown in ("step 1 lost 0.5 1.0 GiB", "b\na"):
        with pytest.raises(AssertionError):
            assert_shows("a\nstep 12  loss 1e-05  3 B\nb", shown)


@pytest.fixture(scope="module")
def tiny_smollm(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    sizes = dict(vocab_size=len(tokenizer), max_position_embeddings=2048)
    folder = make_model(tmp_path_factory.mktemp("docs"), **sizes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "is_real", [False, pytest.param(True, marks=pytest.mark.long)], ids=["tiny", "real"]
)
@pytest.mark.parametrize("page", pages_with("console"))
def test_transcripts_run_and_show_what_they_say(tmp_path, cluster, tiny_smollm, page, is_real):
    cluster.start_worker(model_root="/", share_hub_login=True)

    def localised(text):
        text = text.replace("127.0.0.1:7374", cluster.metrics_address)
        return text if is_real else text.replace(SMOLLM, str(tiny_smollm))

    folder = tmp_path / "checkout"
    for job in shutil.copytree(ROOT / "examples", folder / "examples").glob("*/*.yaml"):
        job.write_text(localised(job.read_text()))
    environment = os.environ | cluster.environment() | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    for language, title, text in blocks_of(page):
        if title and "/" not in title:
            (folder / title).write_text(localised(text))
        if language != "console":
            continue
        for entry in re.split(r"^\$ ", localised(text).replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, shown = entry.split("\n", 1)
            result = subprocess.run(
                ["bash", "-c", f"exec 2>&1; {command}"],
                cwd=folder,
                env=environment | {"LC_COLLATE": "C"},
                stdout=subprocess.PIPE,
                text=True,
                timeout=1800,
            )
            fails = bool(re.search("^hone: ", shown, re.MULTILINE))
            assert result.returncode == fails, f"{command}\n{result.stdout}"
            # A tiny model's answers are noise.
            if is_real or not command.startswith("hone generate"):
                assert_shows(result.stdout, shown)
