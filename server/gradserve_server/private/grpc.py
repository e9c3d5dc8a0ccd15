"""Everything that the server uses of gRPC's private API."""

import logging


def silence_hang_ups() -> None:
    """Drops the traceback that gRPC logs when a caller hangs up just as its reply is sent."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        return "ExecuteBatchError" not in repr(record.exc_info)

    logging.getLogger("grpc._cython.cygrpc").addFilter(is_worth_logging)
