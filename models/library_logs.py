"""Temporary suppression of other libraries' log records."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def suppress_log_warnings(*logger_names: str) -> Iterator[None]:
    """Hide the records below ERROR of the loggers `logger_names` within the block."""
    with ExitStack() as cleanup:
        for logger in map(logging.getLogger, logger_names):
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
