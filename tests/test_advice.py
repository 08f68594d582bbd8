"""The command line tells the truth: in its advice, its checks and its exit status."""

import gzip
import json
import shutil
import subprocess

import pyarrow
import pyarrow.parquet
import pytest

from support.chats import CHAT, Check
from support.models import edit_json
from support.programs import BIN, eventually, flags, hone, refusal, write_rows


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("sequence_len", "did you mean 'max_length'?"),
        ("batch_size", "did you mean 'per_device_train_batch_size'?"),
        ("num_epochs", "did you mean 'num_train_epochs'?"),
        ("lerning_rate", "did you mean 'learning_rate'?"),
        ("adapter", "set lora_r"),
        ("val_set_size", "validation_split_percentage"),
        ("rl_beta", "'beta'"),
        ("num_labels", "counts the labels"),
        ("num_layers", None),
        ("dataset_prepared_path", None),
    ],
)
def test_advice_for_an_unknown_key_is_right_or_absent(key, advice):
    message = refusal("check", **{key: 1}).strip()
    assert advice in message if advice else message.endswith(f"unknown key '{key}'")


def test_a_check_refuses_what_the_job_would(job):
    assert "did you mean 'v_proj'" in refusal(
        "check", **job, lora_r=2, lora_target_modules="q_proj,v_prj"
    )
    assert "fused with its neighbours" in refusal(
        "check", **job, lora_r=2, modules_to_save="k_proj"
    )
    assert "usual rates" in hone("check", **job | dict(learning_rate="2e4")).stderr


def test_every_error_exits_with_1(cluster, job):
    assert "did you mean 'submit'" in refusal("sumbit", "job.yaml")
    assert "not expected" in refusal("status", 1, 2)
    assert "no job with the id or the name" in cluster.refusal("status", "my-run")
    assert "HOST:PORT" in refusal("jobs", server="https://127.0.0.1:1")
    server = f"--server={cluster.address}"
    with open("/dev/full", "w") as full:
        for words in (["submit", *flags(**job)], ["jobs"], ["status", "1"], ["logs", "1"]):
            done = subprocess.run(
                [BIN / "hone", *words, server], stdout=full, stderr=subprocess.PIPE, text=True
            )
            assert done.returncode == 1 and "No space left" in done.stderr, words
    with subprocess.Popen(
        [BIN / "hone", "status", "99", server], stderr=subprocess.PIPE
    ) as unheard:
        unheard.stderr.close()
    assert unheard.returncode == 1


def test_one_fault_is_reported_once(tmp_path, chat_model):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}, *[{"messages": []}] * 2] * 30)
    output = hone("check", model=chat_model, train_file=rows, check=False).stderr
    assert output.count("must be a list of messages") == 1
    assert "lines 2 to 3, 5 to 6" in output and "(60 rows)" in output
    hone("init", model=chat_model, train_file=rows, output=tmp_path / "job.yaml")
    assert "has 60 bad rows" in (tmp_path / "job.yaml").read_text()


@pytest.mark.parametrize(
    ("word", "value"), [("no", False), ("Off", False), ("yes", True), ("'no'", "no"), ("n", "n")]
)
def test_a_word_in_yaml_means_what_it_does_to_pyyaml(tmp_path, cluster, job, word, value):
    (tmp_path / "job.yaml").write_text(f"chat_template_kwargs:\n  enable_thinking: {word}\n")
    spec = cluster.ask("submit", tmp_path / "job.yaml", **job)["spec"]
    assert json.loads(spec["chat_template_kwargs"]) == {"enable_thinking": value}


def test_deepspeeds_keys_are_taken_without_their_prefix(job):
    settings = {"zero_optimization": {"stage": 3, "gather_16bit_weights_on_model_save": True}}
    assert "has no effect" in hone("check", **job, deepspeed=settings, num_processes=2).stderr


def test_files_as_python_and_people_write_them(tmp_path, chat_model):
    def examples(name, content):
        (tmp_path / name).write_bytes(content)
        return Check(model=chat_model, train_file=tmp_path / name).examples

    row = {"prompt": "Is NaN a number?", "completion": 'No, "NaN" is not.'}
    wanted = examples("clean.jsonl", json.dumps(row).encode())
    with_nan = row | {"system": float("nan")}
    assert examples("nan.jsonl", json.dumps(with_nan).encode()) == wanted
    assert examples("nan.json", json.dumps([with_nan]).encode()) == wanted
    assert examples("packed.jsonl", gzip.compress(json.dumps(row).encode())) == wanted
    assert (
        examples("spaced.csv", b'prompt, completion\nIs NaN a number?, "No, ""NaN"" is not."\n')
        == wanted
    )
    empty = write_rows(tmp_path / "empty.jsonl", [row | {"prompt": ""}])
    assert "1 row with an empty prompt" in Check(model=chat_model, train_file=empty).log


def test_a_parquet_page_that_has_lost_its_checksum_is_refused(tmp_path, chat_model):
    file = tmp_path / "rows.parquet"
    table = pyarrow.table({"text": ["A good word."]})
    pyarrow.parquet.write_table(
        table, file, compression="none", write_page_checksum=True, write_statistics=False
    )
    file.write_bytes(file.read_bytes().replace(b"good", b"evil"))
    assert "checksum" in refusal("check", model=chat_model, train_file=file)


def test_the_threads_of_a_run_can_be_limited(tmp_path, job):
    def threads(name, **keys):
        hone("run", **job, backend="cpu", output_dir=tmp_path / name, **keys)
        state = json.loads((tmp_path / name / "checkpoint-8" / "resume_state.json").read_text())
        return state["arithmetic"]["threads"]

    env = {"OMP_NUM_THREADS": "3"}
    assert (threads("a", env=env), threads("b", env=env, threads=2)) == (3, 2)


def test_a_token_that_only_the_tokenizer_has_is_the_models_fault(tmp_path, chat_model):
    model = shutil.copytree(chat_model, tmp_path / "model")
    edit_json(model / "config.json", vocab_size=49152)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "So <think> first."}] * 2)
    message = refusal("check", model=model, train_file=rows)
    assert "resize_token_embeddings" in message and "bad row" not in message


def test_a_run_keeps_no_second_copy_of_its_checkpoints(tmp_path, job):
    keys = job | dict(max_steps=10**6, save_steps=50, backend="cpu", output_dir=tmp_path)
    with subprocess.Popen([BIN / "hone", "run", *flags(**keys)], stderr=subprocess.DEVNULL) as run:
        try:
            eventually((tmp_path / "checkpoint-600").exists)
            # Each checkpoint has five files of its own.
            assert len(list(tmp_path.glob(".hone/*/server/blobs/*"))) < 40
        finally:
            run.terminate()
