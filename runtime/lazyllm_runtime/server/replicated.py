"""The same application on Ray Serve, which routes among the replicas and replaces those that die."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

# For a cluster that we start. Ray reads these as it is imported.
if "RAY_ADDRESS" not in os.environ:
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Stay on the loopback interface.
    # On a busy machine, Ray's defaults starve its proxy and then kill it for being slow to start.
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "30")
    os.environ.setdefault("RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS", "1")  # A stalled one would never drain.
    os.environ.setdefault("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", "lazyllm_runtime.server.affinity.middleware")
os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Or it would show one line for many requests.

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from lazyllm_runtime.backends.choice import choose_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.server.affinity import ChatRouter
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.metrics import Summed
from lazyllm_runtime.server.service import Service
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.server.standalone import listen

APPLICATION = "lazyllm"
_SPARE_REQUESTS = 8
"""Ray lets these through beyond a replica's queue, for the probes and so that the replica itself says 429."""
_DRAIN_S, _METRICS_PATIENCE_S = 600, 8


class Replica:
    def __init__(self, settings: Settings) -> None:
        settings.log_level.apply()
        self._service = Service(settings)
        self._service.loading.result()

    def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        self._service.check_health()

    async def own_metrics(self) -> list[Metric]:
        return list(self._service.metrics.registry.collect())

    async def _all_metrics(self) -> Summed:
        asked = self._all_replicas.broadcast("own_metrics")
        answers = await asked.results_async(timeout_s=_METRICS_PATIENCE_S, return_exceptions=True)
        return Summed([each for each in answers if isinstance(each, list)])

    @cached_property
    def _all_replicas(self) -> DeploymentHandle[Any]:
        return ray_serve.get_app_handle(APPLICATION)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._all_metrics, sends_id=False)

    def __del__(self) -> None:
        """Ray calls it once the replica has drained, and then kills the process."""
        self._service.close()


def serve(settings: Settings, host: str, port: int, announce: Callable[[int], None], replicas: int) -> None:
    """On the cluster at RAY_ADDRESS, or else on a new one on this machine."""
    with listen(host, port) as listener:
        port = listener.getsockname()[1]
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise LazyLLMError(f"cannot reach the Ray cluster: {error}") from None
    stopping = threading.Event()
    try:
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        try:
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            ray_serve.run(_application(settings, replicas), name=APPLICATION, logging_config=quiet)
        except (RuntimeError, TimeoutError, RayError) as error:
            raise LazyLLMError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stopping.set())
        announce(port)
        stopping.wait()
    finally:
        ray_serve.delete(APPLICATION)
        ray.shutdown()


def _application(settings: Settings, replicas: int) -> ray_serve.Application:
    resources = ray.cluster_resources()
    cores = int(resources.get("CPU", 0))
    own_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = settings.engine.threads or max(1, min(cores // replicas, own_cores))
    _, device = choose_backend(Bundle(settings.folder).manifest, settings.engine.backend, settings.engine.device)
    gpus = int(device.startswith("cuda"))
    if "RAY_ADDRESS" not in os.environ:  # Ray would wait for ever for a machine that has them.
        for name, each, there in ("cores", threads, cores), ("GPUs", gpus, int(resources.get("GPU", 0))):
            if replicas * each > there:
                raise LazyLLMError(f"{replicas} replicas need {replicas * each} {name}, and this machine has {there}")
    deployment = ray_serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
        max_ongoing_requests=settings.engine.max_sequences + settings.max_queue + _SPARE_REQUESTS,
        request_router_config=RequestRouterConfig(
            request_router_class=ChatRouter,  # type: ignore[arg-type]
            request_router_kwargs={"slack": max(1, settings.engine.max_sequences // 2)},
        ),
        graceful_shutdown_timeout_s=_DRAIN_S,
    )(ray_serve.ingress()(Replica))
    return deployment.bind(replace(settings, engine=replace(settings.engine, threads=threads)))
