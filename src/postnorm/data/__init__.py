"""The reference task, readers of users' files, prepared corpora and batches."""
