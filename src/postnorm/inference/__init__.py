"""Translating with a finished model."""
