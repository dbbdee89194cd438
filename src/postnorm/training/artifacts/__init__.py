"""What a run writes: the output directory, the model card and the loss curves."""
