"""What `sluiceway usage` prints: a table, CSV, JSON or one HTML page."""

from sluiceway.cli.reports.page import usage_page
from sluiceway.cli.reports.usage import usage_csv, usage_json, usage_table

__all__ = ["usage_csv", "usage_json", "usage_page", "usage_table"]
