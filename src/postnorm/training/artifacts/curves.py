"""A run's curves: loss, validation score and learning rate."""

from pathlib import Path
from typing import Any

from ...files import write_atomically

CURVES_FILE = "curves.png"


def draw_curves(history: list[dict[str, Any]], metric: str, is_smoothed: bool, directory: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so it is not imported before training starts

    panels: dict[str, dict[str, str | None]] = {
        "Loss": {"loss": "training (smoothed labels)" if is_smoothed else "training", "eval_loss": "validation"},
        f"Validation {metric.replace('_', ' ')}": {f"eval_{metric}": None},
        "Learning rate": {"learning_rate": None},
    }
    figure = Figure(figsize=(12, 3.4))
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.9, wspace=0.25)  # automatic layout draws twice
    for axes, (title, curves) in zip(figure.subplots(1, 3, sharex=True), panels.items(), strict=True):
        for name, label in curves.items():
            # After the last step, other weights are validated too. Its first score belongs to the curve.
            points = {entry["step"]: entry[name] for entry in reversed(history) if name in entry}
            style: dict[str, Any] = {"marker": "o", "markersize": 3, "color": "C1"} if name.startswith("eval_") else {}
            axes.plot(list(points), list(points.values()), label=label, **style)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    with write_atomically(directory / CURVES_FILE) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)
