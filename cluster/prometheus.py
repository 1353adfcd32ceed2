"""The HTTP endpoint at which each process serves its metrics to Prometheus."""

from collections.abc import Callable, Iterator, Mapping

import psutil
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

MetricsSource = Callable[[], Mapping[str, float]]
"""Returns a component's current metric values by name."""


def _get_node_metrics() -> dict[str, float]:
    return {"memory_used_ratio": psutil.virtual_memory().percent / 100}


class MetricsServer(Collector):
    """Listens on a free port of `host`, and calls its sources only when it is scraped.

    A metric whose name ends in `_total` is a counter. Any other is a gauge.
    """

    def __init__(self, host: str) -> None:
        self._sources: dict[str, MetricsSource] = {"node": _get_node_metrics}
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._server, _ = start_http_server(0, host, registry)
        self.address = f"{host}:{self._server.server_port}"

    def register_source(self, role: str, source: MetricsSource) -> None:
        """Serve each metric of `source` as `qfleet_ROLE_NAME`."""
        self._sources = self._sources | {role: source}  # A scrape may be iterating over the old dict.

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of every metric. The server's thread calls this for each scrape."""
        for role, source in self._sources.items():
            for name, value in source().items():
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield family(f"qfleet_{role}_{name}", f"The {role}'s {name.replace('_', ' ')}.", value=value)

    def close(self) -> None:
        """Stop the server and release its port."""
        self._server.shutdown()
        self._server.server_close()
