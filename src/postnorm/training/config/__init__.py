"""The settings schema, recipes, migrations and data-derived defaults. Nothing here imports torch."""
