"""The model and its gradients in Numba. Only the compiler subprocess imports this package."""
