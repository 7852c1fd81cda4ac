"""Scheduling for providers' prompt caches, which charge a tenth for input that they have seen.

`requests/outline.py` and `requests/sharing.py` find what a job shares with others, and set its
place in line, when it is accepted. This package uses that at the time of the call, and
`providers/marks.py` writes the marks.
"""
