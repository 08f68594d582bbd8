"""Other people's servers, as real processes on loopback."""

import contextlib
import socket
import subprocess

from support.programs import eventually, flags, tool


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


@contextlib.contextmanager
def running(name, folder, options, is_ready):
    """Runs `tool(name)` with its log in `folder`, and enters once `is_ready(log)`."""
    log = folder / f"{name}.log"
    with log.open("w") as stream:
        command = [tool(name), *flags(**options)]
        process = subprocess.Popen(command, stdout=stream, stderr=stream, cwd=folder)
    try:
        eventually(lambda: process.poll() is not None or is_ready(log.read_text()))
        assert process.poll() is None, log.read_text()
        yield log
    finally:
        process.kill()
        process.wait()
