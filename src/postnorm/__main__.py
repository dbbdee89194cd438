"""`python -m postnorm`, which is also how torchrun and accelerate launch start an installed copy."""

from .scripts import run_and_exit

run_and_exit()
