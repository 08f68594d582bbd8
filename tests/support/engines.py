"""A real PostgreSQL and a real S3 server, on loopback."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from support.programs import eventually, tool
from support.third_party import free_addresses

# No log may show these.
PASSWORD, SECRET_KEY = "pass-4-the-database", "secret-4-the-bucket"
BUCKET = "hone-test"


class Postgres:
    def __init__(self, folder):
        self.folder = folder
        [self.address] = free_addresses(1)
        # It refuses to run as root, so root runs it under another name.
        self.launcher = ["unshare", "--map-user=1000"] if os.geteuid() == 0 else []
        folder.mkdir()
        (folder / "password").write_text(PASSWORD)
        options = ["--username=hone", f"--pwfile={folder}/password", "--auth=scram-sha-256"]
        options += ["--encoding=UTF8", "--no-sync", f"--pgdata={folder}/data"]
        subprocess.run([*self.launcher, tool("initdb"), *options], check=True, capture_output=True)
        self.start()

    def start(self):
        host, port = self.address.split(":")
        command = [tool("postgres"), "-D", self.folder / "data", "-h", host, "-p", port, "-k", ""]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([*self.launcher, *command], stdout=log, stderr=log)
        ready = [tool("pg_isready"), "--quiet", "--host", host, "--port", port]
        eventually(lambda: self.process.poll() is not None or not subprocess.call(ready))
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        """As in a crash: the next start has to recover."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, name):
        return f"postgresql://hone:{PASSWORD}@{self.address}/{name}"

    def sql(self, url, statement):
        command = [tool("psql"), "--no-psqlrc", "--no-align", "--tuples-only", "-c", statement, url]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)


class S3:
    """MinIO, with one bucket."""

    def __init__(self, folder):
        self.folder = folder
        [self.address] = free_addresses(1)
        (folder / "data" / BUCKET).mkdir(parents=True)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "hone-test",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }
        self.start()

    def start(self):
        env = {"MINIO_ROOT_USER": "hone-test", "MINIO_ROOT_PASSWORD": SECRET_KEY}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(self.folder)}
        command = [tool("minio"), "server", "--address", self.address, self.folder / "data"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        eventually(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError):
            return direct.open(f"http://{self.address}/minio/health/cluster").status == 200

    def stop(self):
        self.process.kill()
        self.process.wait()

    def new_prefix(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def objects(self, url):
        """The folders in which MinIO keeps them, by their names under that prefix."""
        root = self.folder / "data" / url.removeprefix("s3://")
        found = (Path(folder) for folder, _, files in os.walk(root) if "xl.meta" in files)
        return {str(folder.relative_to(root)): folder for folder in found}


class Engines:
    def __init__(self, folder):
        self.postgres, self.s3 = Postgres(folder / "postgres"), S3(folder / "s3")
        self.env = self.s3.env

    def new_place(self):
        """The flags of a service that has nothing yet."""
        return {"database": self.postgres.new_database(), "blob_store": self.s3.new_prefix()}

    def close(self):
        self.postgres.stop()
        self.s3.stop()


def run_with_engines(folder, command):
    """The command finds a new place in the variables that hone-server reads."""
    with contextlib.closing(Engines(folder)) as engines:
        place = {f"HONE_{key.upper()}": value for key, value in engines.new_place().items()}
        return subprocess.call(command, env=os.environ | engines.env | place)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(run_with_engines(Path(temporary).resolve(), sys.argv[1:]))
