"""deploy/compose and deploy/kubernetes, as far as they can be tried without containers."""

import copy
import json
import os
import re
import shutil
import stat
import subprocess

import pytest

from support.kubernetes import api_server, kustomize
from support.programs import BIN, ROOT, hone, server_command, tool
from support.prometheus import promtool

COMPOSE = ROOT / "deploy" / "compose"
KUBERNETES = ROOT / "deploy" / "kubernetes"
OVERLAYS = ["base", "watched", "autoscaled", "multi-node", "two-servers"]
PROGRAMS = {"server": "hone-server", "worker": "hone-worker", "client": "hone"}
WITH_PROGRAMS = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def variables_of(*command):
    text = subprocess.run([BIN / command[0], *command[1:], "--help"], capture_output=True).stdout
    return set(re.findall(r"Env:(HONE_\w+)", text.decode()))


def ours(environment):
    return {name for name in environment if name.startswith("HONE_")}


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def compose(*profiles, on_top=(), **variables):
    command = [tool("docker-compose"), "--file", COMPOSE / "compose.yaml", "--env-file", os.devnull]
    command += [f"--file={COMPOSE / name}" for name in on_top]
    command += [*(f"--profile={profile}" for profile in profiles), "config", "--format=json"]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return compose("*")


def published(services):
    return {
        name: [f"{port['host_ip']}:{port['published']}" for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }


def secrets_of(service):
    return [each for each in service["volumes"] if each["source"].endswith("-secrets")]


def make_secrets(service, root):
    """Runs the `secrets` service's command, with its volumes as folders under `root`."""
    places = {"/run/secrets": root}
    for mount in service["volumes"]:
        if mount["type"] == "bind":
            places[mount["target"]] = mount["source"]
        else:
            (root / mount["target"].removeprefix("/run/secrets/")).mkdir(exist_ok=True)
    command = [places.get(word, word) for word in service["entrypoint"]]
    environment = service["environment"] | {"PATH": WITH_PROGRAMS}
    return subprocess.run(command, env=environment, capture_output=True, text=True).returncode


def serve_a_worker(start_cluster, secrets):
    """Starts a server and a worker on those credentials, and returns the cluster."""
    cluster = start_cluster()
    cluster.kill_server()
    cluster.secrets = secrets
    cluster.start_server()
    assert "with TLS and only to those with a token" in cluster.log()
    cluster.start_worker()
    return cluster


def test_compose_starts_a_watched_service_and_a_gpu_worker_by_profile():
    always = {"secrets", "server", "worker", "prometheus", "grafana"}
    assert compose().keys() == always
    assert compose("gpu").keys() == always | {"gpu-worker"}


def test_compose_confines_every_container(services):
    for name, service in services.items():
        assert service["read_only"] and service["cap_drop"] == ["ALL"], name
        assert service["security_opt"] == ["no-new-privileges:true"], name
        assert not service.keys() & {"privileged", "cap_add", "pid", "ipc"}, name
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"]), name
        assert not re.search("PASSWORD|TOKEN|INSECURE", str(service.get("environment"))), name
        for mount in service["volumes"]:
            if mount["type"] == "bind":
                assert mount["read_only"] and os.path.exists(mount["source"]), name
        is_root = service.get("user", "").startswith("0:")
        assert service.get("network_mode") == ("none" if is_root else None), name


def test_compose_publishes_the_api_and_grafana_on_loopback_only(services):
    assert published(services) == {
        "server": ["127.0.0.1:7373", "127.0.0.1:7375"],
        "grafana": ["127.0.0.1:3000"],
    }
    opened = compose(SERVER_ADDRESS="0.0.0.0", SERVER_PORT="1", GRAFANA_PORT="2", WEB_PORT="3")
    assert published(opened) == {"server": ["0.0.0.0:1", "0.0.0.0:3"], "grafana": ["127.0.0.1:2"]}
    watchers = {name for name, each in services.items() if "watching" in each.get("networks", {})}
    assert watchers == {"server", "prometheus", "grafana"}


def test_compose_gives_each_container_its_own_secrets_only(services):
    holders = {"server": "server", "worker": "worker", "gpu-worker": "worker", "client": "admin"}
    for name, service in services.items():
        if name == "secrets":
            continue
        holder = (holders | {"grafana": "grafana"}).get(name)
        mounts = [(m["source"], m["target"], m["read_only"]) for m in secrets_of(service)]
        assert mounts == ([(f"{holder}-secrets", f"/run/secrets/{holder}", True)] if holder else [])
        if name in holders:
            assert service["environment"]["HONE_CREDENTIALS"] == f"/run/secrets/{holder}"
    group = services["secrets"]["user"].split(":")[1]
    assert services["grafana"]["group_add"] == services["client"]["group_add"] == [group]


@pytest.mark.parametrize("name", ["worker", "gpu-worker"])
def test_compose_gives_workers_time_to_save(services, name):
    minutes, seconds = map(int, re.findall(r"\d+", services[name]["stop_grace_period"]))
    assert 60 * minutes + seconds > int(services[name]["environment"]["HONE_STOP_SECONDS"])
    assert "server" in services[name]["depends_on"]


def test_compose_sets_only_variables_that_the_programs_read(services):
    subcommands = {"secrets": ["init"], "client": ["jobs"]}
    for name, service in services.items():
        if "build" in service:
            known = variables_of(PROGRAMS[service["build"]["target"]], *subcommands.get(name, []))
            assert set() < ours(service["environment"]) <= known, name
            assert not service["command"], name


def test_the_first_start_makes_secrets_that_work_and_later_ones_keep_them(tmp_path, start_cluster):
    service = compose(SERVER_NAMES="hone.example,192.0.2.1")["secrets"]
    root = tmp_path / "volumes"
    (root / "original" / "unfinished" / "left by a crash").mkdir(parents=True)
    assert make_secrets(service, root) == 0
    made = files_in(root)

    for name, content in made.items():
        if not name.startswith("original/"):
            assert stat.S_IMODE((root / name).stat().st_mode) == 0o640
            assert content != made["original/hone/authority/tls.key"]
    settings = (ROOT / "deploy" / "grafana" / "grafana.ini").read_text()
    read = re.findall(r"(?:admin_password|secret_key) = \$__file\{/run/secrets/(.*)\}", settings)
    assert len({made[name] for name in read if len(made[name]) > 32}) == 2
    describe = ["openssl", "x509", "-noout", "-text", "-in", root / "server" / "tls.crt"]
    names = subprocess.run(describe, capture_output=True, text=True).stdout
    assert "DNS:server, DNS:hone.example, IP Address:192.0.2.1" in names

    shutil.rmtree(root / "worker")
    assert make_secrets(service, root) == 0
    assert files_in(root) == made

    cluster = serve_a_worker(start_cluster, root)
    cluster.hone("tokens", "create", "me", role="admin", output_dir=tmp_path / "me")
    assert "cpu" in hone("workers", server=cluster.address, credentials=tmp_path / "me").stdout

    shutil.rmtree(root / "original")
    assert make_secrets(service, root) == 0
    kept = {name for name, content in files_in(root).items() if content == made[name]}
    assert kept == {*read, "server/secret.key"}


def test_compose_has_a_form_with_two_equal_servers(tmp_path, start_cluster, engines):
    (tmp_path / "engines.env").write_text("HONE_DATABASE=postgresql://db/hone\n")
    services = compose("*", on_top=["two-servers.yaml"], ENGINES_FILE=str(tmp_path / "engines.env"))
    first, second = services["server"], services["server-2"]
    assert {key for key in first if first[key] != second[key]} == {"ports", "volumes"}
    assert published(services)["server-2"] == ["127.0.0.1:7383", "127.0.0.1:7385"]
    assert {each["source"] for each in second["volumes"]} == {"server-2-data", "server-secrets"}
    assert {"HONE_DATABASE"} < ours(first["environment"]) <= variables_of("hone-server")
    assert [
        name for name, each in services.items() if "HONE_DATABASE" in each.get("environment", {})
    ] == ["server", "server-2"]
    for name in ("worker", "gpu-worker", "client"):
        assert services[name]["environment"]["HONE_SERVER"] == "server:7373,server-2:7373"
    assert all(
        os.path.exists(each["source"])
        for each in services["prometheus"]["volumes"]
        if each["type"] == "bind"
    )

    root = tmp_path / "secrets"
    root.mkdir()
    assert make_secrets(services["secrets"], root) == 0
    key = root / first["environment"]["HONE_SECRET_KEY_FILE"].removeprefix("/run/secrets/")
    assert key.exists()
    cluster = start_cluster(secure=True, engines=engines, secret_key_file=key)
    cluster.start_worker()
    assert "cpu" in cluster.hone("workers").stdout


def test_a_first_start_that_fails_leaves_no_secrets(tmp_path, services):
    service = services["secrets"] | {"environment": {"HONE_DAYS": "never"}}
    assert make_secrets(service, tmp_path) != 0
    assert not files_in(tmp_path)


def test_the_client_script_passes_its_words_and_folder_to_compose(tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "docker").chmod(0o755)
    (tmp_path / "link").symlink_to(COMPOSE / "hone")
    (folder := tmp_path / "my rows").mkdir()
    result = subprocess.run(
        [tmp_path / "link", "submit", "--run_name", "two words"],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == [
        *("compose", "--file", str(COMPOSE.resolve() / "compose.yaml"), "run", "--rm"),
        *("--user", f"{os.getuid()}:{os.getgid()}", "--volume", f"{folder}:/work"),
        *("client", "submit", "--run_name", "two words"),
    ]


@pytest.fixture(scope="module")
def manifests():
    return {name: kustomize(KUBERNETES / name) for name in OVERLAYS}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, manifests):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        assert not kubectl.objection(of_kind("Namespace", manifests["base"]), dry_run="none")
        yield kubectl


@pytest.fixture(scope="module")
def pods(manifests):
    """A pod as each workload of the largest overlay would make it."""
    workloads = map(without_keda, manifests["autoscaled"])
    return {
        f"{each['kind']}/{each['metadata']['name']}": pod_of(each)
        for each in workloads
        if "template" in each.get("spec", {})
    }


def of_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def without_keda(each):
    """Puts the Job that KEDA would make in the place of a ScaledJob."""
    if each["kind"] != "ScaledJob":
        return each
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": each["metadata"]}
    return job | {"spec": each["spec"]["jobTargetRef"]}


def pod_of(workload):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(workload["spec"]["template"])}
    pod["metadata"] |= workload["metadata"]
    for claim in workload["spec"].get("volumeClaimTemplates", []):
        name = claim["metadata"]["name"]
        pod["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    return pod


def environment_of(pod):
    [container] = pod["spec"]["containers"]
    return {each["name"]: each.get("value") for each in container.get("env", [])}


# One test, since an API server is slow to start and each of pytest's processes would have its own.
def test_kubernetes_accepts_the_manifests_and_rejects_broken_ones(kubectl, manifests, pods):
    for name in OVERLAYS:
        assert not kubectl.objection(map(without_keda, manifests[name])), name
    assert len(pods) == 5
    assert not kubectl.objection(pods.values())

    [job] = copy.deepcopy(list(map(without_keda, of_kind("ScaledJob", manifests["autoscaled"]))))
    spec = job["spec"]["template"]["spec"]
    spec["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    assert 'would violate PodSecurity "restricted' in kubectl.objection([job])
    assert 'forbidden: violates PodSecurity "restricted' in kubectl.objection([pod_of(job)])
    spec["terminationGraceSeconds"] = spec.pop("terminationGracePeriodSeconds")
    assert "unknown field" in kubectl.objection([job])


def test_pods_are_confined_and_can_read_their_own_secrets(pods):
    for name, pod in pods.items():
        spec = pod["spec"]
        assert spec["enableServiceLinks"] is spec["automountServiceAccountToken"] is False, name
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"], name
        assert spec["securityContext"]["fsGroup"], name
        for secret in [volume["secret"] for volume in spec["volumes"] if "secret" in volume]:
            assert secret == {"secretName": pod["metadata"]["name"], "defaultMode": 0o440}


def test_pods_use_only_variables_and_commands_that_the_programs_have(tmp_path, pods):
    for name in ("StatefulSet/server", "Deployment/worker", "Job/worker"):
        [container] = pods[name]["spec"]["containers"]
        program = PROGRAMS[container["name"]]
        assert set() < ours(environment_of(pods[name])) <= variables_of(program), name
        assert not container.keys() & {"command", "args"}, name
        for probe in ("startupProbe", "livenessProbe"):
            command = container[probe]["exec"]["command"]
            environment = environment_of(pods[name]) | {"PATH": WITH_PROGRAMS}
            result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True)
            assert command[0] == program and b"nothing is running" in result.stderr, name


def test_workers_have_time_to_save_and_keda_ends_none(manifests, pods):
    for pod in (pods["Deployment/worker"], pods["Job/worker"]):
        stop_seconds = int(environment_of(pod)["HONE_STOP_SECONDS"])
        assert pod["spec"]["terminationGracePeriodSeconds"] > stop_seconds
    assert "HONE_EXIT_WHEN_IDLE" in environment_of(pods["Job/worker"])
    assert "HONE_EXIT_WHEN_IDLE" not in environment_of(pods["Deployment/worker"])
    [scaled] = of_kind("ScaledJob", manifests["autoscaled"])
    assert scaled["spec"]["rollout"] == {"strategy": "gradual"}


def test_workers_of_several_machines_give_their_addresses_and_admit_only_each_other(manifests):
    named = {(each["kind"], each["metadata"]["name"]): each for each in manifests["multi-node"]}
    pod = pod_of(named["Deployment", "worker"])
    [container] = pod["spec"]["containers"]
    environment = environment_of(pod)
    assert {"HONE_RANK_ADDRESS", "HONE_SERVER"} < ours(environment) <= variables_of("hone-worker")
    assert (
        len(environment["HONE_DEVICE"].split(","))
        == container["resources"]["limits"]["nvidia.com/gpu"]
    )
    workers = [{"podSelector": {"matchLabels": pod["metadata"]["labels"]}}]
    policy = named["NetworkPolicy", "ranks"]["spec"]
    assert (policy["ingress"], policy["egress"]) == ([{"from": workers}], [{"to": workers}])


def test_two_servers_have_no_volume_and_are_replaced_and_scraped_one_by_one(tmp_path, manifests):
    objects = manifests["two-servers"]
    [servers] = [
        each for each in of_kind("StatefulSet", objects) if each["metadata"]["name"] == "server"
    ]
    assert servers["spec"]["replicas"] == 2 and not servers["spec"].get("volumeClaimTemplates")
    pod = pod_of(servers)
    [container] = pod["spec"]["containers"]
    assert {"HONE_CREDENTIALS"} < ours(environment_of(pod)) <= variables_of("hone-server")
    assert container.keys() >= {"envFrom", "readinessProbe", "lifecycle"}
    assert {each["name"] for each in container["volumeMounts"]} == {
        each["name"] for each in pod["spec"]["volumes"]
    }
    [budget] = of_kind("PodDisruptionBudget", objects)
    assert budget["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]

    [data] = [
        each["data"] for each in of_kind("ConfigMap", objects) if "alerts.yml" in each["data"]
    ]
    for name, text in data.items():
        (tmp_path / name).write_text(text)
    promtool("check", "config", tmp_path / "prometheus.yml")
    [headless] = [each for each in of_kind("Service", objects) if each["spec"].get("clusterIP")]
    assert f"names: [{headless['metadata']['name']}]" in data["prometheus.yml"]


def test_every_selector_finds_a_pod(manifests, pods):
    labels = [pod["metadata"]["labels"] for pod in pods.values()]
    for service in of_kind("Service", manifests["autoscaled"]):
        assert service["spec"]["selector"] in labels
    policies = json.dumps(of_kind("NetworkPolicy", manifests["autoscaled"]))
    selectors = re.findall(r'"podSelector": \{"matchLabels": (\{.*?\})', policies)
    assert selectors and all(json.loads(each) in labels for each in selectors)


def test_compose_and_kubernetes_watch_with_the_same_images_and_files(services, manifests, pods):
    for name, workload in [("prometheus", "StatefulSet"), ("grafana", "Deployment")]:
        spec = pods[f"{workload}/{name}"]["spec"]
        assert spec["containers"][0]["image"] == services[name]["image"]
        [volume] = [volume["configMap"] for volume in spec["volumes"] if "configMap" in volume]
        maps = of_kind("ConfigMap", manifests["watched"])
        [data] = [each["data"] for each in maps if each["metadata"]["name"] == volume["name"]]
        paths = {item["key"]: item["path"] for item in volume.get("items", [])}
        mounted = {paths[key] if paths else key: text.encode() for key, text in data.items()}
        files = files_in(ROOT / "deploy" / name)
        assert mounted.items() <= files.items()
        assert files.keys() - mounted.keys() <= {"kustomization.yaml", "alerts.test.yml"}


def test_the_programs_read_credentials_as_a_secret_volume_lays_them_out(tmp_path, start_cluster):
    assert server_command("init", output_dir=tmp_path / "made").returncode == 0
    for holder in ("server", "worker", "admin"):
        volume = tmp_path / "volumes" / holder
        shutil.copytree(tmp_path / "made" / holder, volume / "..1")
        (volume / "..data").symlink_to("..1")
        for file in (volume / "..1").iterdir():
            file.chmod(0o440)
            (volume / file.name).symlink_to(f"..data/{file.name}")
    cluster = serve_a_worker(start_cluster, tmp_path / "volumes")
    assert "cpu" in cluster.hone("workers").stdout


def test_an_images_build_sees_every_folder_of_the_programs():
    programs = (ROOT / "CMakeLists.txt").read_text().split("if(HONE_TESTS)\n  enable_testing")[0]
    folders = {
        "cmake",
        "web/src",
        *re.findall(r"^add_subdirectory\((\w+)\)", programs, re.MULTILINE),
    }
    let_in = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {name for name in let_in if not (ROOT / name).is_file()} == folders
