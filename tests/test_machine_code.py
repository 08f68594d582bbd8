"""What nvcc makes of the kernels, read with the disassembler that torch's triton brings."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.programs import ROOT

TOOLS = Path(sysconfig.get_path("platlib")) / "triton" / "backends" / "nvidia" / "bin"
KERNELS = ROOT / "build" / "worker" / "kernels" / "libhone_kernels.a"
CARDS = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
# The most stores of less than 8 bytes that a kernel has: those of a row's or a group's scalars.
SCALAR_STORES = {
    "norm_forward": 2,
    "adamw_8bit": 2,
    "cross_entropy": 2,
    "divergence": 2,
    "sample": 1,
    "find_maxima": 1,
    "choose_scale": 1,
    "attention_forward": 1,
    "attention_queries_backward": 1,
    "delta_chunk_backward": 2,
    # The state that a prompt leaves, which is written once.
    "delta_scan": 16,
    # nvcc makes up to three copies of their loops, in which a warp writes neighbouring scalars.
    "router_forward": 6,
    "router_backward": 3,
    "sort_picks": 3,
    "spread_rows": 1,
}


def dump(*words):
    command = [TOOLS / "cuobjdump", *words, KERNELS]
    output = subprocess.run(
        command, env={"PATH": TOOLS}, capture_output=True, text=True, check=True
    )
    return subprocess.check_output("c++filt", input=output.stdout, text=True)


def name_in(signature):
    return re.search(r"namespace\)::(\w+)", signature)[1]


def test_there_is_code_for_every_card_from_the_t4_on_and_ptx_for_later_ones():
    assert set(re.findall(r"sm_\d+", dump("-lelf"))) == set(CARDS)
    assert "sm_120" in dump("-lptx")


@pytest.mark.parametrize("card", CARDS)
def test_packs_are_stored_whole_and_nothing_spills(card):
    functions = [
        text.split("\n", 1) for text in dump("-sass", "-arch", card).split("Function : ")[1:]
    ]
    assert len(functions) > 50
    for signature, code in functions:
        # Rows that are not aligned are written a value at a time.
        if re.search(r"(cross_entropy|divergence)<\w+, 1[,>]", signature):
            continue
        narrow = [
            store for store in re.findall(r"\bSTG\S*", code) if not re.search("64|128|256", store)
        ]
        assert len(narrow) <= SCALAR_STORES.get(name_in(signature), 0), (signature, narrow)
        assert not re.search(r"\b(STL|LDL)\b", code), signature


def test_rope_without_head_norms_leaves_a_multiprocessor_half_full_or_more():
    usage = dump("-res-usage", "-arch", "sm_90")
    registers = re.findall(r"rope_backward<\w+, false, false>.*\s+REG:(\d+)", usage)
    # Of 65,536 registers, for 1,024 of its 2,048 threads.
    assert len(registers) == 3 and max(map(int, registers)) <= 64
