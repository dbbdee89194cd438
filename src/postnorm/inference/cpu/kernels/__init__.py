"""The model in Numba. Importing a module here compiles it, so only the compiler subprocess (__main__.py) does."""
