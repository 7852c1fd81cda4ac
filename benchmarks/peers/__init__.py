"""The workers that one would write without Sluiceway, for the benchmarks to run beside it.

Start one from the checkout's root, with the variables that `settings.py` lists:

    python -m celery -A benchmarks.peers.plain worker --concurrency 50

Both serve `peer.generate(prompt, max_tokens=256, account="default", cache=True)` on the queues
`high`, `medium` and `low`. Send to it with the app that `celery_app.build_app` gives.
"""
