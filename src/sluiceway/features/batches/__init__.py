"""Half-price work through providers' batch APIs.

An attempt is reserve, send, settle. A batch reserves for many jobs (`packing`), sends once and
follows what becomes of it (`tracking`), and settles each line later (`results`). One worker for
each provider decides when, and watches the deadlines (`manager`).
"""
