"""Synthetic pairs for a small corpus of words, made from pieces of its real pairs. All of it works on token ids."""
