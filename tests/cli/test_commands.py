import os
import socket
import subprocess
import sys
import tomllib

import pytest

import gradserve
from gradserve_server.cli.child import ChildServer
from gradserve_server.settings import Settings, validate


def gradserve_command(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "gradserve_server", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Type `gradserve serve NAME=SOURCE`"),
        (["model.keras"], "`gradserve serve mine=model.keras`"),
        (["a=x", "a=y"], "Two models are named 'a'"),
        (["a=x", "--listen", "0.0.0.0:0"], "Add --token-file or --tls-client-ca, or --allow-unauthenticated"),
        (["a=x", "--listen", "50051"], "is not HOST:PORT"),
        (["a=x", "--tls-key", "key.pem"], "needs both --tls-cert and --tls-key"),
        (["--config", "gone.toml"], "Cannot read 'gone.toml'"),
        (["a=gone.keras", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"], "no such file"),
    ],
)
def test_serve_says_what_is_wrong_in_one_line(arguments, message):
    run = gradserve_command("serve", *arguments)
    assert run.returncode == 1
    assert message in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


def test_a_port_in_use_is_not_shared(server):
    run = gradserve_command("serve", "a=gone.keras", "--listen", server.address)
    assert f"Cannot listen on {server.address}" in run.stderr


def test_serve_takes_several_sources(folder):
    with (
        ChildServer(f"a={folder}/series.keras", f"b={folder}/single.keras") as server,
        gradserve.Client(server.address) as client,
    ):
        assert [(info.name, info.inputs[0].shape) for info in client.list_models()] == [("a", (64, 3)), ("b", (64, 1))]


def test_inspect_prints_facts_settings_and_engines(folder):
    run = gradserve_command("inspect", "image.keras", "--engines", cwd=folder)
    facts, _, rest = run.stdout.partition("# Starter settings")
    starter, _, engines = rest.partition("Engines on")
    rows = [line.split() for line in facts.splitlines()]
    assert ["features", "(7,", "11,", "8)", "<-", "default"] in rows
    assert any("classification" in row for row in rows)
    assert validate(Settings, tomllib.loads("#" + starter)).models["mine"].layer == "features"
    assert [line.split()[0] for line in engines.splitlines() if "differs from" in line] == ["graph", "xla", "litert"]


def test_the_demo_says_so_when_it_cannot_download(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        run = gradserve_command(
            "demo", cwd=tmp_path, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=hub
        )
    assert run.returncode == 1
    assert run.stderr.startswith("gradserve: The demo could not download")
    assert run.stderr.count("\n") == 1
