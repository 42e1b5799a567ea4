"""Scores of forecasts against true frames, and their statistics. A new score goes in `metrics`."""
