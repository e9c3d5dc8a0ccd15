"""Every Prometheus metric. Label values come from the server's own names, never from a request."""

from prometheus_client import Counter, Gauge, Histogram

UNKNOWN_MODEL = "_unknown"  # No model can have this name.
_SECONDS = (*(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05), *(0.1, 0.25, 0.5, 1, 2.5, 5, 10))
_STAGE_SECONDS = (0.000025, 0.00005, *_SECONDS)

REQUESTS = Counter("gradserve_requests", "Calls and stream messages answered.", ["model", "rpc", "code"])
REQUEST_DURATION = Histogram(
    "gradserve_request_duration_seconds",
    "Time from a request's arrival to its serialised reply.",
    ["model", "rpc"],
    buckets=_SECONDS,
)
STAGE_DURATION = Histogram(
    "gradserve_stage_duration_seconds",
    "Time that a request spent in decode, queue, compute and encode.",
    ["model", "stage"],
    buckets=_STAGE_SECONDS,
)
BATCH_SIZE = Histogram(
    "gradserve_batch_size", "Samples per run of an engine.", ["model"], buckets=(1, 2, 4, 8, 16, 32, 64)
)
QUEUE_DEPTH = Gauge("gradserve_queue_depth", "Requests waiting for the engine.", ["model"])
COMPILATIONS = Counter(
    "gradserve_compilations", "Functions traced, compiled or loaded from the cache.", ["model", "engine"]
)
BLANK_MAPS = Counter("gradserve_blank_maps", "Maps in which nothing was positive.", ["model"])
MODEL_INFO = Gauge("gradserve_model_info", "1 for each model in service.", ["model", "version", "engine", "device"])
