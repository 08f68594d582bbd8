"""A week's work through a server: add a token, mix two data sets, sweep two rates, go on from the
best with DPO, push it, and load what was pushed in transformers.
"""

import json
import os
import sys
import sysconfig

import pytest

from support import methods
from support.models import SMOLLM
from support.package import PACKAGE, install, run
from support.programs import write_rows
from support.writable_hub import WritableHub

TOKEN = "<ticket>"
STORY = """
import json, sys
import hone

sft, over, dpo = json.loads(sys.argv[1])
with hone.Client() as client:
    best = client.sweep(over, **sft).best
    print(client.submit(model=best, **dpo).wait().push("story"))
"""
USE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("tester/story")
model = AutoModelForCausalLM.from_pretrained("tester/story", dtype=torch.float32)
chat = [{"role": "user", "content": sys.argv[1]}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
[whole] = model.generate(**prompt, max_new_tokens=8, do_sample=False)
print(*tokenizer.convert_ids_to_tokens(whole[prompt["input_ids"].shape[1] :]))
"""


def turn(role, text):
    return [{"role": role, "content": text}]


def plan(folder, model, rates, dpo_rate):
    """Answers are to begin with the new token. Both data sets teach it two endings, and DPO one."""
    words = methods.WORDS[:24]
    files = {
        name: str(
            write_rows(
                folder / f"{name}.jsonl",
                [
                    {"messages": turn("user", word) + turn("assistant", f"{TOKEN} {ending}")}
                    for word in some
                ],
            )
        )
        for name, some, ending in [
            ("many", words[:16], "no"),
            ("few", words[16:20], "go"),
            ("held", words[20:], "no"),
        ]
    }
    pairs = [
        dict(
            prompt=turn("user", word),
            chosen=turn("assistant", f"{TOKEN} go"),
            rejected=turn("assistant", f"{TOKEN} no"),
        )
        for word in words[:16]
    ]
    common = dict(save_strategy="no", per_device_train_batch_size=4)
    sft = common | dict(
        model=str(model),
        added_tokens=[TOKEN],
        validation_file=files["held"],
        max_steps=40,
        warmup_steps=5,
        datasets=[{"path": files["many"], "weight": 2}, {"path": files["few"], "weight": 1}],
    )
    dpo = common | dict(
        method="dpo",
        train_file=str(write_rows(folder / "pairs.jsonl", pairs)),
        max_steps=6,
        learning_rate=dpo_rate,
        loss_type="sigmoid,sft",
    )
    return sft, {"learning_rate": rates}, dpo


def from_the_command_line(cluster, folder, sft, over, dpo):
    (folder / "sft.json").write_text(json.dumps(sft))
    rates = ",".join(map(str, over["learning_rate"]))
    best, _ = cluster.ask(
        "sweep", folder / "sft.json", over=f"learning_rate={rates}", output=folder / "sweep.html"
    )
    cluster.hone(
        "submit",
        "--follow",
        model=f"job:{best['id']}",
        **dpo,
        push_to_hub=True,
        hub_model_id="story",
    )


def from_python(cluster, folder, *keys):
    python = install(folder / "venv", "--no-deps", PACKAGE)
    # Its libraries are the tests' own, and come after it.
    [packages] = (folder / "venv").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-I", "-c", STORY, json.dumps(keys), env=os.environ | cluster.environment())


@pytest.mark.parametrize("tell", [from_the_command_line, from_python])
@pytest.mark.parametrize("size", ["tiny", pytest.param("real", marks=pytest.mark.long)])
def test_the_whole_story(cluster, tmp_path, monkeypatch, size, tell):
    cluster.start_worker(threads=len(os.sched_getaffinity(0)))
    if size == "real":
        keys = plan(tmp_path, SMOLLM, [1e-7, 1e-3], dpo_rate=1e-4)
    else:
        keys = plan(tmp_path, methods.make_writer(tmp_path / "model"), [1e-5, 2e-2], dpo_rate=2e-3)
    with WritableHub(part_bytes=1 << 26) as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        tell(cluster, tmp_path, *keys)
        answer = run(sys.executable, "-c", USE, methods.WORDS[22]).split()
        hub.shutdown()

    assert [piece.strip("Ġ") for piece in answer] == [
        TOKEN,
        "go",
        "<|im_end|>" if size == "real" else "</s>",
    ]
    card = hub.files("tester/story")["README.md"].decode()
    assert (
        f"sweep-learning_rate={keys[1]['learning_rate'][1]}" in card
        and "many.jsonl, few.jsonl" in card
    )
    assert hub.repositories["tester/story"]["private"]
