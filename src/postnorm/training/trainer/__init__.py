"""The Seq2SeqTrainer subclass, with its arguments, optimisers, callbacks and checkpoints."""
