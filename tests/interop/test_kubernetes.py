"""The manifests, as a real kube-apiserver stores them. There is no kubelet, so no pod runs."""

import json
import re

import pytest

from processes import ROOT, Site, eventually

MANIFESTS = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("kubernetes")) as site:
        site.run("openssl", "genrsa", "-out", "accounts.key")
        (site.directory / "users.csv").write_text("secret,admin,admin,system:masters\n")
        address = site.address()
        site.start(
            address,
            "kube-apiserver",
            f"--etcd-servers=http://{site.etcd().address}",
            f"--bind-address={site.host}",
            f"--advertise-address={site.host}",
            f"--secure-port={address.split(':')[1]}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--cert-dir=certificates",
            "--token-auth-file=users.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        server = [f"--server=https://{address}", "--token=secret", "--certificate-authority=certificates/apiserver.crt"]

        def kubectl(*arguments, **options):
            return site.run("kubectl", *server, "--namespace=tidegate", "--warnings-as-errors", *arguments, **options)

        eventually("the API server", lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0)
        kubectl("create", "namespace", "tidegate")
        kubectl("create", "serviceaccount", "default")
        site.run(site.tidegate, "token", "init", "token")
        kubectl("create", "secret", "generic", "tidegate-token", "--from-file=token")
        kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS)
        yield kubectl


def stored(kubectl, kinds):
    return {
        item["metadata"]["name"]: item["spec"] for item in json.loads(kubectl("get", kinds, "-ojson").stdout)["items"]
    }


@pytest.fixture(scope="module")
def workloads(kubectl):
    return stored(kubectl, "statefulsets,deployments")


def test_each_role_has_its_service_budget_and_probes(kubectl, workloads):
    replicas = {name.removeprefix("tidegate-"): spec["replicas"] for name, spec in workloads.items()}
    assert replicas == {"journal": 3, "manager": 2, "executor": 2, "gateway": 2}
    services, budgets = stored(kubectl, "services"), stored(kubectl, "poddisruptionbudgets")
    for name, spec in workloads.items():
        labels = spec["template"]["metadata"]["labels"]
        assert services[name]["selector"] == budgets[name]["selector"]["matchLabels"] == labels
        assert (services[name]["clusterIP"] == "None") == (spec.get("serviceName") == name)
        [container] = spec["template"]["spec"]["containers"]
        assert container["readinessProbe"] and container["livenessProbe"]


def test_pods_meet_the_pod_security_standards(kubectl, workloads):
    for name, spec in workloads.items():
        level = "baseline" if name == "tidegate-executor" else "restricted"
        kubectl("label", "--overwrite", "namespace", "tidegate", f"pod-security.kubernetes.io/enforce={level}")
        # The StatefulSet's controller would add these.
        claims = [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in spec.get("volumeClaimTemplates", [])]
        pod = {**spec["template"]["spec"], "volumes": spec["template"]["spec"]["volumes"] + claims}
        manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod})
        create = ["create", "--dry-run=server", "--filename=-"]
        eventually(f"{name} to be {level}", lambda: not kubectl(*create, stdin=manifest, check=False).returncode)  # noqa: B023


def test_arguments_are_valid_and_name_pods_that_exist(site, workloads):
    pods = {f"{name}-{index}.{name}" for name, spec in workloads.items() for index in range(spec["replicas"])}
    for name, spec in workloads.items():
        arguments = [word.replace("$(POD)", f"{name}-0") for word in spec["template"]["spec"]["containers"][0]["args"]]
        assert set(re.findall(r"([\w.-]+):7400", " ".join(arguments))) <= pods | {"tidegate-gateway"}
        # The user of tasks exists only in the image.
        site.run(site.tidegate, *[word.replace("=tidegate-task", "=nobody") for word in arguments], "--help")
