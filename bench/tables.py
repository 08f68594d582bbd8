"""Figures as Markdown."""

from collections.abc import Iterable


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join("" if cell is None else str(cell) for cell in cells), "|", flush=True)


def print_head(*columns: str) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))
