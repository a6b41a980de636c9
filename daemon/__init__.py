"""The asyncio service: discovery, traces, periodic tasks and the socket."""
