"""The three APIs that HTTP callers speak, and how a request in one of them reaches a provider.

A job keeps its caller's own body. For each provider that the job tries, `calls.for_provider`
decides what happens to it. If the provider speaks the same dialect, the body passes through
(`passing`). If not, it is translated into chat form, from which every wire format can be written.
"""
