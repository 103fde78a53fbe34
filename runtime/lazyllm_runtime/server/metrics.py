"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.results import Completion
from lazyllm_runtime.server.replies import cached_tokens

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_SHARES = [tenths / 10 for tenths in range(1, 11)]


class Metrics:
    def __init__(self, requests_in_flight: Callable[[], int], scheduler: Callable[[], Scheduler | None]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"lazyllm_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Completion requests, by HTTP status; 499 if the client left", "status")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self._drafted = counter("drafted_tokens", "Guesses that were checked, in finished requests")
        self._accepted = counter("accepted_tokens", "Guesses that were right")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests")
        self._reused_tokens = counter("reused_prompt_tokens", "Work that the prefix cache saved, in tokens")
        self._routes = counter("routes", "Finished requests, by what the policy chose for them", "route")
        self.first_token = Histogram(
            "lazyllm_time_to_first_token_seconds", "With the wait in the queue", buckets=_SECONDS, registry=registry
        )
        self._computed = Histogram(
            "lazyllm_prompt_computed_ratio", "Share of prompt tokens x layers", buckets=_SHARES, registry=registry
        )
        Gauge("lazyllm_requests_in_flight", "Running or waiting", registry=registry).set_function(requests_in_flight)
        registry.register(_EngineCollector(requests_in_flight, scheduler))

    def record(self, completion: Completion, with_prompt: bool) -> None:
        self._drafted.inc(completion.stats.drafted_tokens)
        self._accepted.inc(completion.stats.accepted_tokens)
        if not with_prompt:  # Another answer to the same prompt has counted it.
            return
        self._prompt_tokens.inc(completion.stats.prompt_tokens)
        self._reused_tokens.inc(cached_tokens(completion.stats))
        self._routes.labels(completion.stats.route).inc()
        self._computed.observe(completion.stats.prompt_computed)


class _EngineCollector(Collector):
    """Reads the scheduler's own counts, which are 0 until the model has loaded."""

    def __init__(self, requests_in_flight: Callable[[], int], scheduler: Callable[[], Scheduler | None]) -> None:
        self._requests_in_flight, self._scheduler = requests_in_flight, scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler()
        running, used, budget, preemptions = (
            (len(scheduler.running), scheduler.pool.used_bytes, scheduler.pool.budget_bytes, scheduler.preemptions)
            if scheduler
            else (0, 0, 0, 0)
        )
        waiting = max(0, self._requests_in_flight() - running)
        yield GaugeMetricFamily("lazyllm_queue_depth", "Requests that wait for a place in the batch", waiting)
        yield GaugeMetricFamily("lazyllm_requests_running", "Requests in prefill or decode", running)
        yield GaugeMetricFamily("lazyllm_kv_cache_used_bytes", "What running requests have reserved", used)
        yield GaugeMetricFamily("lazyllm_kv_cache_budget_bytes", "The size of the KV pool", budget)
        yield CounterMetricFamily("lazyllm_preemptions", "Times that a request was preempted", preemptions)
