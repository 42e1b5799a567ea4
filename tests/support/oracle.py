"""The method in float64, written from the paper and sharing no code with the core."""

import numpy as np

MASK = 2**32 - 1


def philox(counter, key):
    c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in counter)
    k0, k1 = key
    for _ in range(10):
        p, q = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & MASK, (p >> 32) ^ c3 ^ k1, p & MASK
        k0, k1 = (k0 + 0x9E3779B9) & MASK, (k1 + 0xBB67AE85) & MASK
    return c0, c1, c2, c3


def noise(seed, trajectory, start, samples, future, frame_shape, member=0):
    """(K, F, channel, x, y)."""
    key = philox((trajectory & MASK, trajectory >> 32, member, 0), (seed & MASK, seed >> 32))[:2]
    size = np.prod(frame_shape)
    sample, lead, quad = np.indices((samples, future, -(-size // 4)))
    words = philox((quad, lead, sample, start), map(int, key))
    normals = []
    for radial, angular in (words[:2], words[2:]):
        pair = np.sqrt(-2 * np.log((radial + 0.5) / 2**32)) * np.exp(2j * np.pi * angular / 2**32)
        normals += [pair.real, pair.imag]
    flat = np.stack(normals, axis=-1).reshape(samples, future, -1)
    return flat[..., :size].reshape(samples, future, *frame_shape)


def ddim(network, context, x, steps):
    """Estimate the clean frames and the noise, and mix them again at the next level."""
    levels = np.linspace(1, 0, steps + 1)
    alpha, sigma = np.cos(levels * np.pi / 2), np.sin(levels * np.pi / 2)
    for i in range(steps):
        v = network(context, x, levels[i])
        clean, epsilon = alpha[i] * x - sigma[i] * v, sigma[i] * x + alpha[i] * v
        x = alpha[i + 1] * clean + sigma[i + 1] * epsilon
    return x


def uncertainty(samples):
    """Eq. 4."""
    deviation = np.std(samples.astype(np.float64), axis=0, ddof=1)
    return np.linalg.norm(deviation.reshape(len(deviation), -1), axis=1)


def step_size(uncertainties, tau):
    """Eq. 5."""
    return max({t for t, value in enumerate(uncertainties, 1) if value < tau} | {1})


def next_horizon(step, horizon, future):
    """One frame past the step, or twice as many if the last passed (docs/reference/method.md)."""
    return min(2 * horizon if step == horizon else step + 1, future)


def rollout(
    network,
    spec,
    context,
    frames,
    tau,
    samples,
    ddim_steps,
    seed,
    trajectory,
    member=0,
    short=False,
):
    """One trajectory's frames, uncertainty and step. It predicts all F frames, short or not."""
    mean, std = (np.reshape(v, (-1, 1, 1)) for v in (spec.mean, spec.std))
    history, spreads, steps = list((context - mean) / std), [], []
    horizon = spec.future
    while len(steps) < frames:
        past = np.stack([history[-spec.context :]] * samples)
        x = noise(seed, trajectory, len(steps), samples, spec.future, spec.frame_shape, member)
        x = np.ascontiguousarray(x)
        if spec.noise_values:
            x[:, 1:] = 0
            x.reshape(samples, -1)[:, -(-spec.noise_values // 4) * 4 :] = 0  # drawn in fours
        if spec.central:
            past, x = np.concatenate([past, past[:1]]), np.concatenate([x, 0 * x[:1]])
        drawn = ddim(network, past, x, ddim_steps)
        if spec.change_scale:
            drawn = history[-1] + spec.change_scale * drawn
        spread = uncertainty(drawn[:samples])
        step = step_size(spread[:horizon], tau)
        horizon = next_horizon(step, horizon, spec.future) if short else spec.future
        history += list(drawn[-1 if spec.central and member == 0 else 0, :step])
        spreads += list(spread[:step])
        steps += [step] * step
    predicted = np.array(history[spec.context :]) * std + mean
    return predicted[:frames], np.array(spreads[:frames]), np.array(steps[:frames])
