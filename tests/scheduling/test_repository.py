"""A model repository through its whole life, with calls running throughout."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gradserve
from tests.support.eager import gradcam
from tests.support.networks import enliven, noise, series_model
from tests.support.serving import metric, samples, serving
from tests.support.waiting import wait_until

SERIES = noise(64, 3)
SETTINGS = 'engine = "graph"\ndeterministic = true\nlabels = "labels.txt"\n'


def test_versions_come_and_go_and_no_call_fails(tmp_path):
    root, expected = tmp_path / "repository", {}

    def publish(version, kept=1.0, name="m"):
        model = enliven(series_model(), None, seed=version)
        expected[version] = gradcam(model, SERIES, "features", final="final")
        (root / name / str(version)).mkdir(parents=True, exist_ok=True)
        model.save(tmp_path / "next.keras")
        content = (tmp_path / "next.keras").read_bytes()
        (root / name / str(version) / "model.keras").write_bytes(
            content[: int(len(content) * kept)]
        )

    publish(1)
    publish(2, kept=0.5)
    (root / "m/settings.toml").write_text(SETTINGS)
    (root / "m/labels.txt").write_text("a\nb\nc\nd\n")
    (root / "m/.partial-7").mkdir()
    (root / "docs").mkdir()
    (root / "m/1/loop").symlink_to("loop")
    (root / "m/1/self").symlink_to(".")
    with serving(tmp_path, {}, "--repository", str(root)) as server, ThreadPoolExecutor() as pool:
        client, finished = server.client, threading.Event()

        def call_throughout():
            versions = set()
            while not finished.wait(0.005):
                result = client.explain("m", SERIES, resize=False)
                np.testing.assert_allclose(
                    result.heatmap, expected[result.model_version].map, atol=1e-4
                )
                np.testing.assert_allclose(
                    result.outputs, expected[result.model_version].outputs, atol=1e-5
                )
                versions.add(result.model_version)
            return versions

        def shown():
            series = [
                one.labels
                for one in samples(server)
                if one.name == "gradserve_model_info" and one.value
            ]
            return sorted(int(labels["version"]) for labels in series if labels["model"] == "m")

        def serves(*versions):
            wait_until(lambda: shown() == list(versions))
            assert client.explain("m", SERIES).model_version == versions[-1]

        calls = pool.submit(call_throughout)
        try:
            serves(1)
            assert metric(server, "gradserve_model_load_failing", model="m") == 1
            assert "Version 2 of model 'm' is not in service" in server.log
            assert "cut short" in server.log
            assert server.log.count("folder 'docs' has no version") == 1
            assert client.explain("", SERIES).model == "m"

            publish(2)
            serves(2)
            wait_until(lambda: metric(server, "gradserve_model_load_failing") == 0)
            assert metric(server, "gradserve_model_loads_total", result="failed") == 1
            with pytest.raises(gradserve.NotFound, match=r"It serves \[2\]"):
                client.explain("m", SERIES, version=1)

            (root / "m/2/settings.toml").write_text(
                'versions_kept = 2\nlabels = ["w", "x", "y", "z"]'
            )
            serves(1, 2)
            assert [client.explain("m", SERIES, version=one, target=0).label for one in (1, 2)] == [
                "a",
                "w",
            ]

            shutil.rmtree(root / "m/2")  # Rolling back.
            serves(1)

            publish(3, kept=0.1)
            shutil.rmtree(root / "m/1")  # With nothing good on disk, what is in memory serves on.
            wait_until(lambda: metric(server, "gradserve_model_load_failing") == 1)
            publish(4, name="other")
            (root / "other/settings.toml").write_text('engine = "graph"')
            wait_until(lambda: len(client.list_models()) == 2)
            serves(1)
        finally:
            finished.set()
        assert calls.result() == {1, 2}

        shutil.rmtree(root / "m")
        wait_until(lambda: [info.name for info in client.list_models()] == ["other"])
        health = health_pb2_grpc.HealthStub(server.channel)
        assert [
            health.Check(health_pb2.HealthCheckRequest(service=name)).status
            for name in ("m", "other")
        ] == [2, 1]
        with pytest.raises(gradserve.NotFound):
            client.explain("m", SERIES)
