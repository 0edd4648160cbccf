"""Prometheus metrics. No label holds a client's text, so their number is bounded."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cbir.index import Index

_DURATION_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, index: Index) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "cbir_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.durations = Histogram(
            "cbir_request_duration_seconds",
            "The time to answer a request, with its upload and queueing.",
            ["route"],
            registry=registry,
            buckets=_DURATION_BUCKETS,
        )
        self.pending_requests = Gauge(
            "cbir_pending_requests", "Requests that are running or queued.", registry=registry
        )
        self.refresh_failures = Counter(
            "cbir_refresh_failures", "Failed checks for newer data.", registry=registry
        )
        for name, description, get_value in (
            ("snapshot", "The served snapshot.", lambda: index.snapshot.manifest.snapshot_number),
            ("images", "Images in the served snapshot.", lambda: len(index)),
            ("cache_bytes", "Cached index data.", lambda: index.row_reader.cache.used_bytes),
        ):
            Gauge(f"cbir_{name}", description, registry=registry).set_function(get_value)


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics, routes: frozenset[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = scope["path"] if scope["path"] in self._routes else "other"
        start_time, status = time.perf_counter(), 500

        async def send_and_record(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with self._metrics.pending_requests.track_inprogress():
                await self._app(scope, receive, send_and_record)
        finally:
            self._metrics.requests.labels(route, status).inc()
            self._metrics.durations.labels(route).observe(time.perf_counter() - start_time)
