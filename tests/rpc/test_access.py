import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gradserve
from gradserve import retries
from gradserve_server import LoadError
from gradserve_server.transport.auth import Access
from tests.support.networks import noise
from tests.support.serving import metric, serving

SERIES = noise(64, 3)
AUTHORITY = trustme.CA()


def credentials(signer=AUTHORITY):
    own = signer.issue_cert("client") if signer else None
    identity = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()) if own else ()
    return grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes(), *identity)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files, own = tmp_path_factory.mktemp("tls"), AUTHORITY.issue_cert("127.0.0.1")
    for name, pem in (
        ("cert", own.cert_chain_pems[0]),
        ("key", own.private_key_pem),
        ("ca", AUTHORITY.cert_pem),
    ):
        pem.write_to_path(files / name)
    (files / "tokens").write_bytes(
        b"\xef\xbb\xbffirst-secret\r\n#old-secret\r\n\r\n second-secret \r\n"
    )
    return files


def guarded(folder, files, **flags):
    arguments = [
        part
        for flag, name in flags.items()
        for part in (f"--{flag.replace('_', '-')}", str(files / name))
    ]
    model = {"source": str(folder / "series.keras"), "engine": "graph", "deterministic": True}
    return serving(files, {"m": model}, *arguments, "--log-requests")


def test_tls_and_tokens(folder, files):
    with guarded(folder, files, tls_cert="cert", tls_key="key", token_file="tokens") as server:
        for token in ("first-secret", "second-secret"):
            with gradserve.Client(
                server.address, token=token, credentials=credentials(None)
            ) as client:
                assert client.explain("m", SERIES).request_id in server.log
                assert next(client.explain_stream("m", [SERIES])).error is None
        for token in (None, "wrong-secret", "first-secre", "#old-secret"):
            with gradserve.Client(
                server.address, token=token, credentials=credentials(None)
            ) as client:
                for call in (
                    lambda: client.explain("m", SERIES),
                    lambda: list(client.explain_stream("m", [SERIES])),
                    client.list_models,
                ):
                    with pytest.raises(gradserve.Unauthenticated):
                        call()
        with pytest.raises(gradserve.Unavailable):
            server.client.list_models()  # Without TLS.
        with grpc.secure_channel(server.address, credentials(None)) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service="m")
            )
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert metric(server, "gradserve_refusals_total", reason="unauthenticated") == 12
        assert "secre" not in server.log


def test_mutual_tls(folder, files, monkeypatch):
    with guarded(folder, files, tls_cert="cert", tls_key="key", tls_client_ca="ca") as server:
        with gradserve.Client(server.address, credentials=credentials()) as client:
            assert client.explain("m", SERIES).model == "m"
        monkeypatch.setattr(retries, "_UNREACHABLE_SECONDS", 0.2)
        for signer in (None, trustme.CA()):
            with (
                gradserve.Client(server.address, credentials=credentials(signer)) as client,
                pytest.raises(gradserve.Unavailable),
            ):
                client.explain("m", SERIES)


def test_only_loopback_is_open_by_default(files):
    """Nothing is bound here: `Access` only checks the set-up."""
    for address in ("127.0.0.2:1", "localhost:1", "[::1]:1"):
        Access(address)
    for address in ("0.0.0.0:1", "[::]:1"):
        with pytest.raises(LoadError, match="--allow-unauthenticated"):
            Access(address, files / "cert", files / "key")
        Access(address, files / "cert", files / "key", files / "ca")
        Access(address, token_file=files / "tokens")
        Access(address, allow_unauthenticated=True)


def test_unusable_secrets_stop_the_start(files):
    (files / "blank").write_text("\n \n")
    with pytest.raises(LoadError, match="at least one token"):
        Access("127.0.0.1:0", token_file=files / "blank").interceptors()
    with pytest.raises(LoadError, match="key that matches"):
        Access("127.0.0.1:0", files / "ca", files / "key").listen(None)
