"""An S3 server and a Dask cluster on loopback, for the tests and the benchmarks."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

SECONDS_TO_START = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + SECONDS_TO_START
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(module, *arguments, cwd=None, env=None, start=(sys.executable, "-m")):
    process = subprocess.Popen(
        [*start, module, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def s3_environment(port):
    """With it, a client has no reason to ask anything but that port."""
    return {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def s3_server(bucket):
    """Gives its process, and a client's environment."""
    port = free_port()
    with running("moto.server", "-H", "127.0.0.1", "-p", port, env=s3_environment(port)) as server:
        wait_until(lambda: _is_listening(port))
        assert _put(port, bucket)
        yield server, s3_environment(port)


@contextmanager
def seaweed_server(bucket, folder):
    """As `s3_server`, but SeaweedFS, which is as fast as a real store."""
    folder.mkdir()
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    options = [f"-{part}.port={port}" for part, port in ports.items()]
    options += [f"-{part}.port.grpc={free_port()}" for part in ports]
    options += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
    options += ["-ip=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0", "-dir=."]
    options += ["-master.volumeSizeLimitMB=1000", "-volume.max=20", "-s3.config=users.json"]
    user = {"name": "testing", "actions": ["Admin", "Read", "List", "Write"]}
    keys = {"credentials": [{"accessKey": "testing", "secretKey": "testing"}]}
    users = [user | keys, {"name": "anonymous", "actions": ["Admin"]}]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    port = ports["s3"]
    with running("weed", "server", *options, cwd=folder, start=()) as server:
        wait_until(lambda: _put(port, bucket))
        wait_until(lambda: _put(port, f"{bucket}/ready", b"0" * 4096))
        yield server, s3_environment(port)


def _put(port, path, content=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", content, method="PUT")
    with suppress(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return True
    return False


@contextmanager
def dask_cluster(folder, workers):
    """Gives the scheduler's address, and each worker's process by its address.

    `workers` has each one's environment. Each has a cache of its own, and one thread.
    """
    from distributed import Client

    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    port, processes = free_port(), {}
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:
        stack.enter_context(running("distributed.cli.dask_scheduler", *local, "--port", port))
        for number, environment in enumerate(workers):
            own, port = folder / f"worker{number}", free_port()
            options = ["--nthreads", 1, "--no-nanny", "--worker-port", port]
            (own / "tmp").mkdir(parents=True)
            variables = {"TVMPACK_CACHE": str(own), "TMPDIR": str(own / "tmp"), **environment}
            command = ["distributed.cli.dask_worker", address, *local, *options]
            process = stack.enter_context(running(*command, cwd=own, env=variables))
            processes[f"tcp://127.0.0.1:{port}"] = process
        with Client(address, timeout=SECONDS_TO_START, set_as_default=False) as client:
            client.wait_for_workers(len(workers), timeout=SECONDS_TO_START)
        yield address, processes
