"""Providers whose simulators keep to one vendor's rules. Each reasons, and signs its reasoning."""

# The vendor that the simulator plays, and the provider's settings.
VENDORS = {
    "claude": (None, {"kind": "anthropic", "vendor": "anthropic", "model": "claude-opus-5-6"}),
    "gpt": ("openai", {"kind": "openai", "vendor": "openai", "model": "gpt-6-luna"}),
    "deepseek": ("deepseek", {"kind": "compatible", "vendor": "deepseek"}),
}


def simulated(stack, names, **options):
    """The simulators and the providers' settings, both by name."""
    options |= {"reasoning_tokens": 5, "chunk_delay": 0.02}
    sims = {name: stack.simulator(vendor=VENDORS[name][0], **options) for name in names}
    return sims, {name: stack.provider(sims[name], **VENDORS[name][1]) for name in names}
