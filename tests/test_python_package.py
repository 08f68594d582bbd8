"""The Python client as users install it, with the docs' examples."""

import os
import re
import shutil
import sys
import tomllib

from support.models import SMOLLM
from support.package import PACKAGE, install, run
from support.programs import ROOT, column, read_state


def test_the_generated_files_are_current(tmp_path):
    run(sys.executable, PACKAGE / "generate.py", tmp_path)
    source = PACKAGE / "src" / "hone"
    committed, fresh = (
        {file.name: file.read_bytes() for file in [*root.glob("v1/*_pb2.*"), root / "tables.json"]}
        for root in (source, tmp_path)
    )
    assert committed == fresh, "run .venv/bin/python client/python/generate.py"


def example_in(page, number=0):
    example = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number]
    assert SMOLLM in example
    return example


def test_the_readme_example_runs_from_a_wheel_on_the_oldest_libraries(service, job, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, PACKAGE)
    needs = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [need.replace(">=", "==") for need in needs]
    python = install(tmp_path / "venv", *tmp_path.glob("*.whl"), *oldest)

    example = example_in("README.md")
    assert len(example.splitlines()) == 5
    example = example.replace(SMOLLM, str(job["model"]))
    example = example.replace("examples/orders/train.jsonl", str(job["train_file"]))
    run(python, "-I", "-c", example, cwd=tmp_path, env=os.environ | service.environment())
    (result,) = (tmp_path / "out").iterdir()
    losses = column(read_state(result), "loss")
    assert losses[-1] < losses[0] and (result / "adapter_model.safetensors").exists()


def test_the_manual_example_runs_from_a_git_url_on_pure_python_protobuf(service, job, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(PACKAGE, checkout / "client" / "python")
    shutil.copy(ROOT / ".gitignore", checkout)
    git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *words)
    python = install(tmp_path / "venv", f"git+file://{checkout}#subdirectory=client/python")
    (installed,) = (tmp_path / "venv").glob("lib/*/site-packages/hone")
    assert (installed / "py.typed").exists() and (installed / "v1" / "job_pb2.pyi").exists()

    # The tiny model has no tokenizer, so its rows are ids.
    examples = [example_in("docs/python.md", number) for number in range(2)]
    example = re.sub(r'\{"prompt".*\}', '{"input_ids": [3, 3 + n, 2]}', "".join(examples))
    example = example.replace(SMOLLM, str(job["model"]))
    pure = {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    environment = os.environ | service.environment() | pure
    printed = run(python, "-I", "-c", example, cwd=tmp_path, env=environment)
    assert [line.split()[0] for line in printed.splitlines()][:2] == ["10", "20"]
    assert (tmp_path / "out" / "sums" / "adapter_model.safetensors").exists()
