"""Model cards: generating one, and merging it with its owner's edits."""
