"""A real lazyllm-serve process."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families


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
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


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
