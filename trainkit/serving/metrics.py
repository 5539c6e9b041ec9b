"""What `/metrics` reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "trainkit", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace="trainkit", registry=registry)

        self.requests = counter("requests", "Well-formed completion requests, by how they ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, including those that were cached.")
        self.cached_tokens = counter("cached_prompt_tokens", "Tokens of prompts that came from the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.running = gauge("replies_running", "Replies that are being generated.")
        self.waiting = gauge("replies_waiting", "Replies that are queued.")
        self.cache_size = gauge("kv_cache_size_tokens", "--cache-tokens.")
        self.cache_running = gauge("kv_cache_running_tokens", "KV cache that running replies have reserved.")
        self.cache_kept = gauge("kv_cache_prefix_tokens", "KV cache that holds the prompts of finished replies.")
        text = "From a request's arrival to a reply's first token."
        self.first_token = Histogram("trainkit_time_to_first_token_seconds", text, buckets=_SECONDS, registry=registry)
