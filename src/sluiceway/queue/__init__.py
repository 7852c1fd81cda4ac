"""A job's whole life, from its submission to its outcome. Read these in order:

    transitions.py   the state diagram, with one function for each edge
    submit.py        a new job is stored, and is queued at once if a slot is free
    backlog.py       what a job can wait for
    gate.py          for each of those, how many jobs may go and why the others wait
    scheduler.py     which of them go first
    dispatcher.py    the round that puts gates and scheduler together, and publishes the jobs
    job.py           the job as a worker has it; `outcomes.py` has the ways to give it back
    watcher.py       how a caller learns that it has ended

`worker/maintenance.py` calls the dispatcher, and makes the transitions that time brings about.
"""
