"""Serve the last step's metrics to Prometheus. They are formatted only when scraped."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from paceline.health.detector import Floats
from paceline.health.phases import Phases
from paceline.spec.errors import UserError


class Exporter(Collector):
    def __init__(self, host: str, port: int, cleanup: ExitStack) -> None:
        self._values: dict[str, float] = {}
        self._ranks: tuple[Phases, Floats] | None = None
        (registry := CollectorRegistry()).register(self)
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise UserError(
                f"output.prometheus cannot use {host}:{port}: {error.strerror}."
            ) from None
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)

    def track(self, step: int, values: Mapping[str, float]) -> None:
        self._values = self._values | dict(values) | {"step": step}

    def track_ranks(self, phases: Phases, factors: Floats) -> None:
        self._ranks = phases, factors

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in self._values.items():
            yield GaugeMetricFamily(f"paceline_{name}", "As in metrics.jsonl", value)
        if self._ranks is None:
            return
        phases, factors = self._ranks
        seconds = GaugeMetricFamily(
            "paceline_phase_seconds", "In the last step", labels=["rank", "phase"]
        )
        slowdown = GaugeMetricFamily(
            "paceline_slowdown", "1 if the rank is not slow", labels=["rank"]
        )
        for rank, factor in enumerate(factors):
            slowdown.add_metric([str(rank)], factor)
            for name, values in zip(Phases._fields[:-1], phases, strict=False):
                seconds.add_metric([str(rank), name.removesuffix("_s")], values[rank])
        yield from (seconds, slowdown)
