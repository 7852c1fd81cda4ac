"""Comparing runs of the same rows: their agreement with known labels, their cost and latency.

`variants` reads what each run did for each row, `labels` says whether an answer is right, and
`comparison` adds that up with the formulas of `statistics`. `report` shows the result.
"""
