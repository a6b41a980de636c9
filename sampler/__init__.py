"""Watches processes and emits records. Knows nothing of the event loop, the store or clients."""
