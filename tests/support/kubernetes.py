"""Kubernetes's API server, without nodes or controllers: it judges objects and runs none."""

import contextlib
import secrets
import subprocess

import yaml

from support.programs import flags, server_command, tool
from support.third_party import free_addresses, running


def kustomize(folder):
    built = subprocess.run([tool("kubectl"), "kustomize", folder], capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return list(yaml.safe_load_all(built.stdout))


class Kubectl:
    def __init__(self, options):
        self.options = flags(**options)

    def __call__(self, *words, text=None):
        command = [tool("kubectl"), *self.options, *words]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    def objection(self, objects, dry_run="server"):
        """What the server has against these objects, if only a warning."""
        strict = ["--validate=strict", "--warnings-as-errors", f"--dry-run={dry_run}"]
        result = self("apply", "--filename=-", *strict, text=yaml.safe_dump_all(objects))
        assert bool(result.returncode) == bool(result.stderr), result.stderr
        return result.stderr


@contextlib.contextmanager
def api_server(folder):
    """Yields a Kubectl."""
    # Hone's certificate for loopback serves as well as any.
    assert server_command("init", output_dir=folder / "keys").returncode == 0
    keys = folder / "keys" / "server"
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    (folder / "kubeconfig").touch()
    store, peer, api = free_addresses(3)
    kubectl = Kubectl(
        {
            "kubeconfig": folder / "kubeconfig",
            "cache-dir": folder / "cache",
            "server": f"https://{api}",
            "certificate-authority": keys / "ca.crt",
            "token": token,
        }
    )
    etcd = {
        "listen-client-urls": f"http://{store}",
        "advertise-client-urls": f"http://{store}",
        "listen-peer-urls": f"http://{peer}",
        "initial-advertise-peer-urls": f"http://{peer}",
        "initial-cluster": f"default=http://{peer}",
    }
    apiserver = {
        "etcd-servers": f"http://{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api.split(":")[1],
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "tls-cert-file": keys / "tls.crt",
        "tls-private-key-file": keys / "tls.key",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://{api}",
        "service-account-key-file": keys / "tls.crt",
        "service-account-signing-key-file": keys / "tls.key",
        # No controller makes the account that it would demand for each pod.
        "disable-admission-plugins": "ServiceAccount",
    }

    def answers(log):
        return "Serving securely" in log and kubectl("get", "--raw=/readyz").returncode == 0

    with (
        running("etcd", folder, etcd, lambda log: "ready to serve client requests" in log),
        running("kube-apiserver", folder, apiserver, answers),
    ):
        yield kubectl
