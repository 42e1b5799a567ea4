"""Stands in for the GPU on which the tuner tries its settings."""

import torch

from export.kernels.tiles import Tiles


class ScriptedTrial:
    """Small tiles win under 16 rows. One fast setting is wrong, and another changes the bits."""

    device = "cpu"
    large, small, wrong, reordered = Tiles(128), Tiles(64), Tiles(32), Tiles(16)

    def runner(self, variants, rows):
        self.choice, self.rows = variants[1]["block"], rows
        return self

    def predict(self):
        return torch.tensor({self.wrong: 2.0, self.reordered: 1.0001}.get(self.choice, 1.0))

    def is_right(self, v):
        return v < 1.1

    def launches(self, kind=None):
        return []

    def time_launches(self, runner, launches):
        if self.choice == self.wrong:
            return 0
        return self.choice.tokens if self.rows < 16 else 1 / self.choice.tokens
