"""From a file of pairs to a finished model: settings, the Trainer, checkpoints and the card."""
