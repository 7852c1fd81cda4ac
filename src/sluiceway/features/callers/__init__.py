"""Paying once for an HTTP request: a repeat joins the earlier job, and no call is made for nobody.

    registry.py   which server has each job's caller, or since when that caller has been gone
    check.py      the worker's test that somebody can receive the answer of a job's next call

`server/repeats.py` keeps the registry up to date.
"""
