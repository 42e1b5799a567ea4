"""The training loops, and all that lets a run be shared, stopped and resumed."""
