import os
import socket
import subprocess
import sys
import tomllib

import pytest

import gradserve
from gradserve_server import LoadError
from gradserve_server.cli import inspect
from gradserve_server.cli.main import _parser
from gradserve_server.cli.sources import find_model
from gradserve_server.settings import Settings, validate
from gradserve_server.tools.child_server import ChildServer


def gradserve_command(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "gradserve_server", *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Type `gradserve serve NAME=SOURCE`"),
        (["model.keras"], "`gradserve serve mine=model.keras`"),
        (["a=x", "a=y"], "Two models are named 'a'"),
        (
            ["a=x", "--listen", "0.0.0.0:0"],
            "Add --token-file or --tls-client-ca, or --allow-unauthenticated",
        ),
        (["a=x", "--listen", "50051"], "is not HOST:PORT"),
        (["a=x", "--tls-key", "key.pem"], "needs both --tls-cert and --tls-key"),
        (["--config", "gone.toml"], "Cannot read 'gone.toml'"),
        (
            ["a=gone.keras", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"],
            "no such file",
        ),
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
        assert [(info.name, info.inputs[0].shape) for info in client.list_models()] == [
            ("a", (64, 3)),
            ("b", (64, 1)),
        ]


def test_inspect_prints_facts_settings_and_engines(folder):
    run = gradserve_command("inspect", "image.keras", "--engines", cwd=folder)
    facts, _, rest = run.stdout.partition("# Starter settings")
    starter, _, engines = rest.partition("Engines on")
    rows = [line.split() for line in facts.splitlines()]
    assert ["features", "(7,", "11,", "8)", "<-", "default"] in rows
    assert any("classification" in row for row in rows)
    assert validate(Settings, tomllib.loads("#" + starter)).models["mine"].layer == "features"
    assert [line.split()[0] for line in engines.splitlines() if "differs from" in line] == [
        "graph",
        "xla",
        "litert",
    ]


def test_inspect_takes_the_settings_of_the_model_with_that_source(
    folder, tmp_path, monkeypatch, capsys
):
    config = tmp_path / "models.toml"
    config.write_text(
        f"[models.pets]\nsource = '{os.path.relpath(folder, tmp_path)}/image.keras'\nlayer = "
        "'early'"
    )
    monkeypatch.chdir(folder)
    for source in ("pets", "image.keras"):
        inspect.run(_parser().parse_args(["inspect", source, "--config", str(config)]))
        printed = capsys.readouterr().out
        assert [line.split()[0] for line in printed.splitlines() if "<- default" in line] == [
            "early"
        ]
        assert "Starter settings" not in printed


def test_a_source_must_be_that_of_one_model_in_the_settings(tmp_path, monkeypatch):
    def find(*arguments):
        name, settings, _ = find_model(
            _parser().parse_args(["inspect", *arguments, "--config", "set/models.toml"])
        )
        return name, settings.models[name].trust_code

    sources = {"near": "a.keras", "made": "zoo:make", "one": "b.keras", "two": "./b.keras"}
    (tmp_path / "set").mkdir()
    (tmp_path / "set/models.toml").write_text(
        "".join(f"models.{n}.source = '{s}'\n" for n, s in sources.items())
    )
    for file in ("a.keras", "set/a.keras", "set/b.keras"):
        (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    assert find("set/a.keras") == ("near", False)
    assert find("zoo:make", "--trust-code") == ("made", True)
    with pytest.raises(
        LoadError, match=r"no model whose name or source is 'a\.keras'.* Choose from 'near', 'made'"
    ):
        find("a.keras")
    with pytest.raises(LoadError, match="the source of 'one' and 'two'"):
        find("set/b.keras")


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
