"""The daemon's side of exact traces.

wire.py and replay.py are links to the agent's own files, since importing `stackreel.agent` starts an agent.
"""
