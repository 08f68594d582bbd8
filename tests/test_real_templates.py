"""Published chat templates render as in transformers, and only their answers are learnt.

CI takes some of TRL's. `scripts/test --long` takes all of them, and the *.jinja files of the folder
that TEMPLATE_CORPUS names.
"""

import os
from pathlib import Path

import pytest

from support.chats import TEMPLATES
from support.template_trial import CHATS, MARKER, Trial

IN_CI = {"qwen3", "qwen3_coder", "gptoss", "llama3_1", "deepseekv3", "glm4moe", "gemma3"}
IN_CI |= {
    "gemma4_v5",
    "gemma4_v10",
    "qwen3_5_think",
    "olmo3_instruct",
    "phi4_mini",
    "mistral_medium_3_5",
}
# After the served prompt, these write a header or the end of a turn before a call or an answer.
HEADER_IN_THE_ANSWER = ("diffusion_gemma", "GigaChat3-")
MORE = sorted(Path(os.environ.get("TEMPLATE_CORPUS", "/nonexistent")).glob("*.jinja"))
FILES = [
    pytest.param(file, id=file.stem, marks=[] if file.stem in IN_CI else pytest.mark.long)
    for file in [*sorted(TEMPLATES.glob("*.jinja")), *MORE]
]


def is_rightly_refused(trial, chat, reason):
    """The template fails in transformers too, or it drops a message."""
    counts = [at for at, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
    renders = [trial.jinja(chat, at + 1) for at in counts] + [
        trial.jinja(chat, at, True) for at in counts
    ]
    if "takes in the end of a turn or a header" in reason:
        return any(name in trial.name for name in HEADER_IN_THE_ANSWER)
    return None in renders or "leaves out" in reason


@pytest.mark.parametrize("file", FILES)
def test_the_text_is_jinjas(tmp_path, file):
    trial = Trial(tmp_path, file)
    for name, examples in trial.hone(assistant_only_loss=False).items():
        chat = CHATS[name]
        if isinstance(examples, str):
            assert is_rightly_refused(trial, chat, examples), (name, examples)
            continue
        text, wanted = "".join(piece["text"] for piece in examples[0]), trial.jinja(chat)
        # Hone ends an answer that the template leaves open, and puts back a system text that only
        # a prompt has.
        if wanted and chat["messages"][0]["content"] in wanted and text != wanted.rstrip() + "</s>":
            assert text == wanted, name


@pytest.mark.parametrize("file", FILES)
def test_each_answer_is_learnt_alone_after_its_served_prompt(tmp_path, file):
    trial = Trial(tmp_path, file)
    for name, examples in trial.hone().items():
        chat = CHATS[name]
        if isinstance(examples, str):
            assert is_rightly_refused(trial, chat, examples), (name, examples)
            continue
        answers = {
            "".join(before["text"] for before in pieces[:at]): piece["text"]
            for pieces in examples
            for at, piece in enumerate(pieces)
            if piece["learnt"]
        }
        for at, message in enumerate(chat["messages"]):
            prompt = trial.jinja(chat, at, prompt=True)
            if message["role"] != "assistant" or prompt is None:
                continue
            assert prompt in answers, (name, at)
            answer = answers[prompt]
            own = "tide" if "tool_calls" in message else message["content"]
            assert own in answer, (name, at, answer)
            others = [each["content"] for each in chat["messages"] if each["role"] != "assistant"]
            assert not any(text in answer for text in others), (name, at, answer)
            cuts = [
                found
                for found in MARKER.finditer(prompt + answer)
                if found.start() < len(prompt) < found.end()
            ]
            assert not cuts, (name, at, answer)
