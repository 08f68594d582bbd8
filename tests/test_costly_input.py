"""Input that is deep, wide or slow gets a message, and stops nothing else."""

import shutil

import grpc
import pytest

from support.api import Api
from support.chats import CHAT
from support.programs import refusal, write_rows

DEEP = '{"a":' + "[" * 200_000 + "]" * 200_000 + ',"b":1}'
TEMPLATES = {
    "{{ ([1] * 100000000000) | sum }}": "takes more than 5 s",
    "{{ 1" + "+x" * 300_000 + " }}": "nested too deep",
    "{% set n = namespace() %}{% set n.n = n %}{{ n }}": "nested more than",
    "{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}": "nested too deep",
}


def wide(keys):
    return ",".join(f'"k{at}":1' for at in range(keys))


def test_a_submission_is_answered(cluster):
    api = Api(cluster)
    for keys, words in [
        (dict(chat_template_kwargs=DEEP), "nested more than 100 deep"),
        (dict(optim="galore_adamw", optim_target_modules=["(a?|b?){40}(?!)"]), "too many steps"),
    ]:
        with pytest.raises(grpc.RpcError, match=words):
            api.submit(**keys)
    api.submit(optim="galore_adamw", optim_target_modules=["(a?|b?){40}x"])
    api.submit(chat_template_kwargs="{" + wide(90_000) + "}")
    assert len(cluster.ask("jobs")) == 2


def test_a_config_fails_only_its_own_job(tmp_path, cluster, job):
    worker = cluster.start_worker(model_root=tmp_path)
    model = shutil.copytree(job["model"], tmp_path / "model")
    config = (model / "config.json").read_text().lstrip("{")
    (model / "config.json").write_text(f'{{"deep": {DEEP},{config}')
    name = Api(cluster).submit(model_name_or_path=str(model)).name
    assert "nested more than 100 deep" in cluster.refusal("wait", name)
    (model / "config.json").write_text(f"{{{wide(200_000)},{config}")
    cluster.hone("wait", cluster.submit(**job | dict(model=model, lora_r=2, max_steps=1)))
    assert worker.poll() is None


def test_a_deep_row_is_a_bad_row(tmp_path, job):
    (tmp_path / "rows.jsonl").write_text(DEEP + "\n")
    message = refusal("check", **job | dict(train_file=tmp_path / "rows.jsonl"))
    assert "line 1: it is nested more than 100 deep" in message


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template_is_refused_once(tmp_path, chat_model, template):
    (tmp_path / "template.jinja").write_text(template)
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    keys = dict(model=chat_model, train_file=rows, chat_template=tmp_path / "template.jinja")
    assert TEMPLATES[template] in refusal("check", **keys)


def test_a_pattern_that_backtracks_is_refused(job):
    assert "too many steps" in refusal(
        "check", **job, optim="galore_adamw", optim_target_modules="(.*)*(?!)"
    )


def test_a_job_file_of_many_unknown_keys_is_refused(tmp_path):
    (tmp_path / "job.yaml").write_text("".join(f"key{at}: 1\n" for at in range(40_000)))
    assert "40000 problems" in refusal("check", tmp_path / "job.yaml")
