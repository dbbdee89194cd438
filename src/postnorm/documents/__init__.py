"""Translating catalogs, tables and subtitles into the same format. Nothing here imports torch."""
