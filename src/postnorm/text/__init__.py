"""Lines, languages and sentences. Nothing here imports torch."""
