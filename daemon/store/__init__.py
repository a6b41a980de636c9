"""Chunks on disk: writing, reading and retention."""
