"""A flight recorder for Python on Linux. Imports nothing, so the agent and the sampler stay light."""
