"""What the system shows of itself: status, usage reports, logs, metrics and alerts."""
