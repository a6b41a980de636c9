"""Typed settings and their presets."""
