"""The forward and backward pass on a CPU, as compiled kernels. Each core takes a shard of the batch."""
