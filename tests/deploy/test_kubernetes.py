"""The manifests, as kustomize builds them, against the API's schemas and against each other."""

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.prometheus_operator.v1 import ServiceMonitor

from gradserve_server.settings import Limits
from tests.deploy.programs import DEPLOY, image_command, run

KINDS = {
    "Deployment",
    "Service",
    "HorizontalPodAutoscaler",
    "PodDisruptionBudget",
    "ServiceMonitor",
}


def build(folder):
    return {
        one["kind"]: one
        for one in yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes" / folder))
    }


def pod_and_container(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    return pod, container


@pytest.fixture(scope="module", params=["base", "gpu"])
def objects(request):
    return build(request.param)


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_objects_match_the_strict_schemas(objects, version):
    assert objects.keys() == KINDS
    for kind in KINDS - {"ServiceMonitor"}:
        assert kubernetes_validate.validate(objects[kind], version, strict=True) == version


def test_the_service_monitor_matches_the_operators_schema(objects):
    monitor = ServiceMonitor.model_validate(objects["ServiceMonitor"], extra="forbid")
    service = objects["Service"]
    assert monitor.spec.selector.match_labels.items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor.spec.job_label] == "gradserve"
    assert monitor.spec.endpoints[0].port in [port["name"] for port in service["spec"]["ports"]]


def test_everything_selects_the_pods(objects):
    deployment = objects["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert (
        objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
        == deployment["metadata"]["name"]
    )


def test_the_pod_runs_the_images_own_command_and_gives_it_what_it_names(objects):
    _, container = pod_and_container(objects)
    assert [
        word for argument in container["args"] for word in argument.split("=")
    ] == image_command()
    options = dict(argument.split("=") for argument in container["args"][1:])
    ports = {port["name"]: f"0.0.0.0:{port['containerPort']}" for port in container["ports"]}
    assert ports == {"grpc": options["--listen"], "metrics": options["--metrics-listen"]}
    assert {port["targetPort"] for port in objects["Service"]["spec"]["ports"]} == ports.keys()
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert {options["--repository"], options["--token-file"].rpartition("/")[0], "/tmp"} <= mounts


def test_a_pod_is_given_time_to_drain(objects):
    pod, container = pod_and_container(objects)
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + Limits().drain_seconds


def test_the_gpu_overlay_asks_for_a_gpu_and_its_image():
    _, container = pod_and_container(build("gpu"))
    assert container["image"] == "gradserve:gpu"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
