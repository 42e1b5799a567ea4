"""What the numbers stand for: units, dates and places, and whether they match the model's."""
