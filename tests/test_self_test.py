"""A device proves each tuned operation before its first job. The stand-in has the faults."""

import json
import re
import subprocess

import pytest
from pytest import approx

from support.programs import BIN, column, flags, hone, outcome_of, train


def doctor(device, faults="", *words):
    return hone("doctor", *words, device=device, env={"STANDIN_FAULTS": faults}, check=False)


def checks_of(device, faults=""):
    verdict = json.loads(doctor(device, faults, "--json").stdout)
    return {check["name"]: check for check in verdict["checks"]}


def failures(checks):
    return {name: c["outcome"] for name, c in checks.items() if c["outcome"] != "PASSED"}


def test_the_report_is_markdown_with_each_operations_error_and_times():
    result = doctor("cpu")
    assert result.returncode == 0, result.stderr
    assert re.match(r"- Device: cpu, .+\n- Hone: \d\S+ \(\w{16}\)\n\n\| Operation ", result.stdout)
    figures = r"(\S+) \| +(\S+) \| +(\S+) \| +(\S+) \|"
    error, allowed, tuned, twin = re.search(
        rf"\| linear +\| passed +\| {figures}", result.stdout
    ).groups()
    assert float(error) < float(allowed) and float(tuned) > 0 and float(twin) > 0


def test_a_fault_in_any_operation_is_laid_at_its_own_door():
    faults = {
        "fp32_sums": "addmm.dtype_out",
        "dropout": "kernels::Dropout",
        "rms_norm": "NormBackward",
        "layer_norm": "NormBackward",
        "rope": "RopeForward",
        "swiglu": "SwigluBackward",
        "cross_entropy": "CrossEntropy",
        "gradient_norm": "SumOfSquares",
        "adamw": "kernels::AdamW",
        "adamw_8bit": "AdamW8Bit",
        "nf4": "Nf4Expand",
        "fp8": "_scaled_mm",
        "efficient_attention": "_efficient_attention_backward",
        "flash_attention": "_flash_attention_backward",
        "cudnn_attention": "cudnn_attention_backward",
        "tiled_attention": "TiledAttentionBackward",
        "shared_prefixes": "SumOverPaths",
        "delta_rule": "DeltaConvolutionBackward",
        "routing": "RouterBackward",
        "mxfp4": "Mxfp4Expand",
        "grouped_products": "GroupedGradient",
        "paged_attention": "PagedAttention",
        "sampling": "Sampling",
        "divergence": "Divergence",
    }
    checks = checks_of("standin", ",".join(f"{name}=wrong" for name in faults.values()))
    assert failures(checks) == dict.fromkeys(faults, "WRONG")
    assert checks.keys() - faults.keys() == {
        "device",
        "linear",
        "aligned_head",
        "wide_lora",
        "cutlass_products",
        "twins",
    }
    assert re.match(r"rope in bf16, at 37 by 80 in form 0: off by ", checks["rope"]["detail"])


def test_a_job_falls_back_on_the_twins_of_what_fails_and_trains_rightly(tmp_path, cluster, job):
    faults = "SwigluBackward=wrong,RopeBackward=crash,CrossEntropy=error,SumOfSquares=hang"
    worker = cluster.start_worker(
        device="standin:t4", env={"STANDIN_FAULTS": faults}, self_test_seconds=10
    )
    for finding in (
        "swiglu failed the self-test on cuda:1: swiglu in fp16",
        "rope failed the self-test on cuda:1: its process was ended by SIGABRT",
        "an illegal memory access",
        "gradient_norm failed the self-test on cuda:1: it took over 10 s",
    ):
        assert finding in worker.log.read_text()

    name = cluster.submit(**job, dtype="fp32")
    ours, wanted = outcome_of(cluster, name)["state"], train(tmp_path / "cpu", **job)
    assert column(ours, "grad_norm") == approx(column(wanted, "grad_norm"), rel=1e-4)
    log = cluster.hone("logs", name).stdout
    assert "rope, swiglu, cross_entropy, gradient_norm failed the self-test on standin:t4" in log
    assert "rms_norm, layer_norm, adamw," in log
    assert sum(value for key, value in cluster.scrape().items() if "kernel_fallback" in key) == 4


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ("aten::mm=wrong", "it fails at plain arithmetic"),
        ("aten::mm=crash", "it fails at plain arithmetic: its process was ended by SIGABRT"),
        ("SwigluForward=wrong,aten::silu=wrong", "an operation and its plain twin both fail"),
    ],
)
def test_a_device_that_cannot_be_trusted_takes_no_job(tmp_path, faults, reason):
    command = [BIN / "hone-worker", *flags(device="standin:t4", work_dir=tmp_path)]
    environment = {"STANDIN_FAULTS": faults, "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and f"cuda:1 is not offered, as {reason}" in result.stderr


def test_the_verdict_is_cached_by_card_and_driver_and_a_damaged_one_is_made_anew(tmp_path, cluster):
    def is_tested(device, faults=""):
        environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "STANDIN_FAULTS": faults}
        return (
            "the self-test of"
            in cluster.start_worker(device=device, env=environment).log.read_text()
        )

    assert [is_tested(device) for device in ("cpu", "cpu,cpu", "standin:other")] == [
        True,
        False,
        True,
    ]
    # The stand-in's driver names its faults.
    assert [is_tested("standin:other", faults) for faults in ("", "nothing=slow")] == [False, True]
    for file in (tmp_path / "cache" / "hone" / "self-test").iterdir():
        file.write_text(file.read_text()[:100])
    assert is_tested("cpu")


@pytest.mark.parametrize(
    ("slow", "faster"),
    [
        ("_flash_attention", {"cudnn_attention"}),
        ("cudnn_attention=slow,aten::addmm.out", {"wide_lora"}),
    ],
)
def test_the_plan_takes_the_variants_that_were_timed_faster(cluster, job, slow, faster):
    """The stand-in's clock is a model, so nothing here depends on real time."""
    cluster.start_worker(device="standin:a100", env={"STANDIN_FAULTS": f"{slow}=slow"})
    for repeatable, wanted in ((False, faster), (True, {"wide_lora"})):
        name = cluster.submit(**job | dict(max_steps=1), lora_r=4, full_determinism=repeatable)
        cluster.hone("wait", name)
        plan = re.search(r"kernels: (.*)", cluster.hone("logs", name).stdout)[1].split(", ")
        assert {"cudnn_attention", "wide_lora"} & set(plan) == wanted
