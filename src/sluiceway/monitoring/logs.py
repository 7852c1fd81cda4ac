"""Logs on standard error, plain or as JSON, with the job's id."""

import json
import logging
from datetime import UTC, datetime

# At INFO these write a line or two for every message or request.
NOISY_LOGGERS = ("celery.app.trace", "celery.worker.strategy", "alembic", "httpx2", "openai")
FAILURE_FIELDS = ("provider", "account", "kind")


class PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job = f" [{job_id}]" if (job_id := getattr(record, "job_id", None)) else ""
        return f"{self.formatTime(record)} {record.levelname}{job} {record.message}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname,
                "logger": record.name,
                "job_id": getattr(record, "job_id", None),
                "message": super().format(record),
            }
            | {name: getattr(record, name) for name in FAILURE_FIELDS if hasattr(record, name)}
        )


def start_logging(level: str = "info", format: str = "plain") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if format == "json" else PlainFormatter())
    # Only our own loggers go down to DEBUG, at which the libraries' would write prompts.
    ours = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(ours, logging.INFO), handlers=[handler], force=True)
    logging.getLogger("sluiceway").setLevel(ours)
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(max(ours, logging.WARNING))
    logging.captureWarnings(True)
