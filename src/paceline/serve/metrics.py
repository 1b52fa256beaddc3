"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paceline.inference.completion import Completion
from paceline.inference.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        scheduler, pages = engine.scheduler, engine.scheduler.pages

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"paceline_{name}", meaning, labels, registry=registry)

        self.responses = counter("responses", "To requests for completions.", "status")
        self._completions = counter("completions", "That have ended.", "finish_reason")
        self._tokens = counter("tokens", "Of completions that have ended.", "kind")
        self._first, self._whole = (
            Histogram(
                f"paceline_{name}_seconds",
                "From a request's arrival.",
                registry=registry,
                buckets=_SECONDS,
            )
            for name in ("first_token", "completion")
        )
        gauges = {
            "running": ("Completions in the batch.", lambda: len(scheduler.running)),
            "waiting": ("Completions in the queue.", lambda: len(scheduler.waiting)),
            "preemptions": ("Since the start.", lambda: scheduler.preemptions),
            "cache_pages": ("In all.", lambda: pages.count),
            "cache_pages_held": ("By running completions.", lambda: pages.count - pages.available),
            "cache_pages_kept": ("For later requests to share.", lambda: pages.cached),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"paceline_{name}", meaning, registry=registry).set_function(read)

    def note(self, completion: Completion, seconds: float) -> None:
        """Each time that it has changed."""
        if len(completion.tokens) == 1 and completion.finish_reason not in ("cancelled", "error"):
            self._first.observe(seconds)
        if completion.finish_reason:
            self._whole.observe(seconds)
            self._completions.labels(completion.finish_reason).inc()
            self._tokens.labels("prompt").inc(len(completion.prompt) * bool(completion.tokens))
            self._tokens.labels("cached").inc(completion.cached_tokens)
            self._tokens.labels("generated").inc(len(completion.tokens))
