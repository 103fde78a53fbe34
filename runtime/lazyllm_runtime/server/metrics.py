"""What /metrics reports."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lazyllm_runtime.audit.outcomes import OUTCOMES
from lazyllm_runtime.cache.disk_prefix_cache import DiskPrefixCache
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.results import Completion
from lazyllm_runtime.server.replies import cached_tokens

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_SHARES = [tenths / 10 for tenths in range(1, 11)]
_NOT_SUMMED = re.compile(r"_created$|_start_time_|_dir_\w+_bytes$")
"""Times of day, and the folder that replicas share."""


class Metrics:
    def __init__(self, requests_in_flight: Callable[[], int], scheduler: Callable[[], Scheduler | None]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"lazyllm_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"lazyllm_{name}", meaning, labels, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Completion requests, by HTTP status; 499 if the client left", "status")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self._drafted = counter("drafted_tokens", "Guesses that were checked, in finished requests")
        self._accepted = counter("accepted_tokens", "Guesses that were right")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests")
        self._reused_tokens = counter("reused_prompt_tokens", "Work that the prefix cache saved, in tokens")
        self._routes = counter("routes", "Finished requests, by what the policy chose for them", "route")
        self._audits = counter("audits", "Pruned requests that were checked against dense", "outcome")
        for outcome in OUTCOMES:
            self._audits.labels(outcome)
        self._skipped_audits = counter("skipped_audits", "Requests that were sampled for an audit, and got none")
        self._first_token = histogram("time_to_first_token_seconds", "With the wait in the queue", _SECONDS)
        self._first_token_by_route = histogram("route_time_to_first_token_seconds", "By route", _SECONDS, "route")
        self.between_tokens = histogram("time_between_tokens_seconds", "Within one answer", _SECONDS)
        self._computed = histogram("prompt_computed_ratio", "Share of prompt tokens x layers", _SHARES)
        Gauge("lazyllm_requests_in_flight", "Running or waiting", registry=registry).set_function(requests_in_flight)
        registry.register(_EngineCollector(requests_in_flight, scheduler))

    def record_first_token(self, seconds: float, route: str) -> None:
        self._first_token.observe(seconds)
        self._first_token_by_route.labels(route).observe(seconds)

    def record_audit(self, outcome: str | None) -> None:
        (self._audits.labels(outcome) if outcome else self._skipped_audits).inc()

    def record(self, completion: Completion, with_prompt: bool) -> None:
        self._drafted.inc(completion.stats.drafted_tokens)
        self._accepted.inc(completion.stats.accepted_tokens)
        if not with_prompt:  # Another answer to the same prompt has counted it.
            return
        self._prompt_tokens.inc(completion.stats.prompt_tokens)
        self._reused_tokens.inc(cached_tokens(completion.stats))
        self._routes.labels(completion.stats.route).inc()
        self._computed.observe(completion.stats.prompt_computed)


class Summed(Collector):
    """The metrics of several replicas, as those of one server."""

    def __init__(self, replicas: Sequence[Sequence[Metric]]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        for name, family in {each.name: each for replica in self._replicas for each in replica}.items():
            values = defaultdict(list)
            for each in (each for replica in self._replicas for each in replica if each.name == name):
                for sample in each.samples:
                    values[sample.name, tuple(sample.labels.items())].append(sample.value)
            total = Metric(name, family.documentation, family.type)
            for (sample_name, labels), own in values.items():
                total.add_sample(sample_name, dict(labels), max(own) if _NOT_SUMMED.search(sample_name) else sum(own))
            yield total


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
        cache = scheduler.prefix_cache if scheduler else None
        used, budget = (cache.used_bytes, cache.budget_bytes) if cache else (0, 0)
        yield GaugeMetricFamily("lazyllm_prefix_cache_used_bytes", "What the prefix cache holds in memory", used)
        yield GaugeMetricFamily("lazyllm_prefix_cache_budget_bytes", "The most that it may", budget)
        if isinstance(cache, DiskPrefixCache):
            used, budget, tokens = cache.files.used_bytes, cache.files.budget_bytes, cache.loaded_tokens
            yield GaugeMetricFamily("lazyllm_prefix_cache_dir_used_bytes", "What its folder holds", used)
            yield GaugeMetricFamily("lazyllm_prefix_cache_dir_budget_bytes", "The most that it may", budget)
            yield CounterMetricFamily("lazyllm_prefix_cache_dir_loaded_tokens", "Tokens that came from it", tokens)
