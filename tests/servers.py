"""A real lazyllm-serve process, or its application in this one."""

import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import openai
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.pruning.policy_names import resolve_policy
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.service import Service
from lazyllm_runtime.server.settings import Settings


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    model: str
    port: int

    def client(self, api_key="unused", max_retries=0):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=max_retries)

    def send(self, path, body=None, **headers):
        """Returns the connection, with the reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with self.send(path, body, **headers).getresponse() as reply:
            return reply.status, reply.read().decode()

    def metric(self, name, **labels):
        return metric_in(self.fetch("/metrics")[1], name, **labels)


def metric_in(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def logged(text, kind="request"):
    """The fields of each such line."""
    return [dict(each.split("=", 1) for each in line.split()) for line in re.findall(rf"{kind} (id=.*)", text)]


@contextmanager
def in_process(bundle, policy="dense", engine=None, **settings):
    """A client with the `service`, and some of what a `Server` has. A process takes two seconds to import."""
    engine = EngineSettings(threads=1, **engine or {})
    policy = resolve_policy(policy, Bundle(bundle).manifest)
    service = Service(Settings(bundle, "m", policy, None, 4, 2**20, None, engine, **settings))
    service.loading.result()
    with TestClient(create_app(service), raise_server_exceptions=False) as client, closing(service):
        client.service, client.model = service, "m"
        client.client = lambda: openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused", http_client=client)
        client.metric = lambda name, **labels: metric_in(client.get("/metrics").text, name, **labels)
        yield client


@contextmanager
def running(bundle, folder, *flags, **environment):
    """In `folder`, which is also its home: Ray asks the cloud's metadata service unless it finds this file there."""
    folder, log = Path(folder), Path(folder, "server.log")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    command = [Path(sys.executable).with_name("lazyllm-serve"), Path(bundle).absolute(), "--port", "0", *flags]
    environment = os.environ | {"HOME": str(folder), **environment}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, env=environment) as run:

        def announced():
            assert run.poll() is None, log.read_text()
            return re.search(r"Serving (.+) at http://127.0.0.1:(\d+)/v1", log.read_text())

        try:
            found = wait_for(announced, 300)
            yield Server(run, log, found[1], int(found[2]))
        finally:
            run.terminate()
            try:
                run.wait(60)
            finally:
                run.kill()


def replica_ids(server):
    """Of the processes below this server, those that Ray has named as replicas."""

    def descendants(process_id):
        lists = Path(f"/proc/{process_id}/task").glob("*/children")
        children = [int(child) for each in lists for child in _read(each).split()]
        return children + [each for child in children for each in descendants(child)]

    return [each for each in descendants(server.process.pid) if "ServeReplica" in _read(Path(f"/proc/{each}/cmdline"))]


def _read(path):
    try:
        return path.read_text()
    except OSError:  # The process has ended.
        return ""
