"""The loss that turns a trained model into a sampler of one or two steps, and keeps its spread.

It is an energy score: a sample's distance from the truth, less a share of its distance from a
second sample. The first term alone would collapse the samples onto one forecast. With the second,
they settle apart by a fixed fraction of the error that the model expects in that frame.
"""

import math

import torch
from torch import Tensor

from runtime.scores import metrics
from training.losses import diffusion

# At 1 the spread would equal the error of the mean, and a sample would be √2 times as far off.
# For Gaussian errors the fraction is R / √(2 − R²): here 0.29, which costs a sample 4%.
REPULSION = 0.4
TWIN_SHARE = 0.25  # of the windows, which get a second sample
LEAST_ENERGY = 1e-4  # that of white noise at a hundredth of a channel's standard deviation


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Between frames, averaged. The spectral term gives the spread the error's scales."""
    difference = a - b
    norms = torch.linalg.vector_norm(difference, dim=(2, 3, 4)) / math.sqrt(a[0, 0].numel())
    return norms.mean() + torch.fft.rfft2(difference, norm="ortho").abs().mean()


def spectrum_gap(a: Tensor, b: Tensor) -> Tensor:
    """The mean absolute log ratio of normalised frames' spectra, but for their means.

    Where a pattern's place is unsure, `distance` is lowest for a blur. This is blind to places.
    """
    shell, sizes = (torch.from_numpy(n).to(a.device) for n in metrics.shells(a.shape[-2:]))
    waves = torch.view_as_real(torch.fft.fft2(torch.stack([a, b]), norm="ortho"))
    energy = waves.square().sum(-1).flatten(-2)
    totals = torch.zeros_like(energy).index_add(-1, shell, energy)[..., : len(sizes)]
    ours, theirs = (totals / sizes + LEAST_ENERGY).log()
    return (ours - theirs)[..., 1:].abs().mean()


def excess(a: Tensor, b: Tensor) -> Tensor:
    """How far each field of `a` reaches past the extremes of that of `b`, averaged."""
    above, below = a.amax((-2, -1)) - b.amax((-2, -1)), b.amin((-2, -1)) - a.amin((-2, -1))
    return (above.relu() + below.relu()).mean()


def loss(
    network: diffusion.Network,
    ddim_steps: int,
    change_scale: float,
    context: Tensor,
    truth: Tensor,
    steps: Tensor,
    noise: Tensor,
    *,
    spectrum: float = 0,
    overshoot: float = 0,
) -> Tensor:
    """Two windows of each example. As in a rollout, the second starts from the first one's sample.

    `truth` and `noise` are (batch, window, F, channel, x, y), and `steps` (batch,) says how many
    frames of the first window are accepted. The last two weigh `spectrum_gap` and `excess`.
    """
    count, twins = len(context), math.ceil(TWIN_SHARE * len(context))
    rows = torch.arange(count, device=context.device)[:, None]
    kept = steps.long()[:, None] + torch.arange(context.shape[1], device=context.device)
    scores = []
    for window in (0, 1):
        x = torch.cat([noise[:, window], noise[:twins, 1 - window]])
        samples = diffusion.sample(network, torch.cat([context, context[:twins]]), x, ddim_steps)
        first, second = samples[:count], samples[count:]
        spread = distance(first[:twins], second)
        target = diffusion.to_target(context, truth[:, window], change_scale)
        score = distance(first, target) - REPULSION / 2 * spread
        frames = diffusion.to_frames(context, first, change_scale)
        for weight, term in ((spectrum, spectrum_gap), (overshoot, excess)):
            if weight:  # scaled as the distances are
                score = score + weight / (change_scale or 1) * term(frames, truth[:, window])
        scores.append(score)
        context = torch.cat([context, frames.detach()], dim=1)[rows, kept]
    return torch.stack(scores).mean()
