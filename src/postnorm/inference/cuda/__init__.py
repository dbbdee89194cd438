"""The GPU backend: a static cache, beam selection on the device, and steps replayed as CUDA graphs."""
