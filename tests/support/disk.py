"""Faults of a program's disk, through tests/faults/disk_faults.cpp."""

from support.programs import ROOT, eventually

PRELOAD = {"LD_PRELOAD": str(ROOT / "build" / "tests" / "libdisk_faults.so")}


class Disk:
    """Programs that are started with `env` obey it."""

    def __init__(self, folder):
        self.rule = folder / "disk-rule"
        self.env = PRELOAD | {"FAULT_RULE": str(self.rule)}

    def fill(self, path_part):
        self.rule.write_text(f"full {path_part}")

    def hold(self, path_part):
        self.rule.with_suffix(".hit").unlink(missing_ok=True)
        self.rule.write_text(f"stuck {path_part}")

    def wait_for_held_write(self):
        eventually(self.rule.with_suffix(".hit").exists)

    def mend(self):
        self.rule.unlink()


def what_a_power_cut_leaves(synced, inode, target):
    """Builds the folder anew in `target`, from only what had been synced."""
    target.mkdir()
    listing = synced / f"{inode}.list"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        child, kind, name = line.split(" ", 2)
        if kind == "folder":
            what_a_power_cut_leaves(synced, child, target / name)
        else:
            copy = synced / child
            (target / name).write_bytes(copy.read_bytes() if copy.exists() else b"")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 4] ^= 1
    path.write_bytes(content)
