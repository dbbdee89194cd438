"""Looking inside a model: the shape trace, the page and the figure."""
