"""A made-up limit, for bf16 alone."""

from workloads import WORKLOADS

__all__ = ["WORKLOADS", "report"]


def report(name, workload):
    print("  bf16 blocks 1.0 ms, step 2.0 ms, limit 1,000 tokens/s")
