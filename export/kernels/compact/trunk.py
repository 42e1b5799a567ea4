"""The trunk: from a trajectory's context to its central forecast, and the gate of its tail.

A row of the grid is a trajectory, and a block takes TILE of its tokens. The residual stream `h` is
float32 and (trajectory, token, width). `weights.py` gives the layout of the weights.

A few trajectories leave most of a GPU idle, and their time is the latency of the chain of launches.
With AHEAD, a block therefore loads its weights while the launches before it still run. They are a
second copy, `*_ahead`, in the order of the tensor cores' registers. Every sum has the same order
either way. Hopper multiplies small tiles with `mma` and large ones with `wgmma`, which both add 16
terms at a time and round alike, so the bits are the same.
"""

import triton
import triton.language as tl

from export.kernels.compact.lattice import cell_along, patch_at, position, to_lines, token_at
from export.kernels.compact.shape import CompactShape
from export.kernels.compact.stream import load_stream, store_stream, stream_places
from export.kernels.shared.dense import add_mlp, bias_rows, matrix_rows, to_half, twice_gelu
from export.kernels.shared.fragments import load_right_operand, store_fragments
from export.kernels.shared.primitives import release_next, wait_for_inputs


@triton.jit
def stem(
    context: tl.tensor,
    h: tl.tensor,
    gains: tl.tensor,
    weight: tl.tensor,
    weight_ahead: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    SLICE: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Embed the 2 × 2 patches around each token, in all frames of the context."""
    WIDTH: tl.constexpr = SHAPE.width
    FIRST: tl.constexpr = SHAPE.features_ahead if AHEAD else 0
    release_next(OVERLAP and EARLY)
    trajectory = tl.program_id(1).to(tl.int64)
    context += trajectory * (SHAPE.context * SHAPE.given * SHAPE.grid_x * SHAPE.grid_y)
    rows, columns = stream_places(TILE, WIDTH)
    tokens = tl.program_id(0) * TILE + rows
    stream = bias_rows(bias, TILE, WIDTH)
    if SHAPE.has_ends:
        x, y = position(tokens, SHAPE.tokens, SHAPE.corners_y)
        stream += load_stream(places + (x * WIDTH + columns))
        stream += load_stream(places + ((SHAPE.corners_x + y) * WIDTH + columns))
    if AHEAD:
        first_weights = load_right_operand(weight_ahead, FIRST, WIDTH)
    wait_for_inputs(OVERLAP)
    if AHEAD:
        stream = tl.dot(_features(context, gains, 0, FIRST, SHAPE, TILE), first_weights, stream)
    # Not pipelined: on Hopper the next slice would overwrite registers that a product still reads.
    for first in tl.range(FIRST, SHAPE.features, SLICE, num_stages=1):
        weights = matrix_rows(weight, first, SLICE, WIDTH)
        stream = tl.dot(_features(context, gains, first, SLICE, SHAPE, TILE), weights, stream)
    h += trajectory * (SHAPE.tokens * WIDTH)
    store_stream(h + (tokens * WIDTH + columns), stream, tokens < SHAPE.tokens)


@triton.jit
def conv_block(
    h_in: tl.tensor,
    h_out: tl.tensor,  # fp16 after the last block, as only products read that
    mix: tl.tensor,
    up: tl.tensor,
    up_ahead: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    down_ahead: tl.tensor,
    down_bias: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    SWEEP: tl.constexpr,  # the runs that the threads cover with four values each
    SLICE: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add the MLP of a depthwise 3 × 3 convolution to the stream.

    A tile is made of runs of RUN tokens along x. A thread takes a whole run, whose tokens share
    most of their neighbours.
    """
    RUNS: tl.constexpr = TILE // RUN
    WIDTH: tl.constexpr = SHAPE.width
    FIRST: tl.constexpr = SHAPE.hidden_ahead if AHEAD else 0
    release_next(OVERLAP and EARLY)
    origin = tl.program_id(1).to(tl.int64) * (SHAPE.tokens * WIDTH)
    # The taps are loaded for one sweep, so each thread gets those of its own columns.
    sweep = tl.arange(0, SWEEP * WIDTH)[None, :]
    columns = sweep % WIDTH
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS // SWEEP)[:, None] * SWEEP + sweep // WIDTH
    x, y = _run_start(runs, RUN, SHAPE)
    h_in += origin
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(mix + tap * WIDTH + columns),)  # type: ignore[assignment]
    if AHEAD:
        first_up = load_right_operand(up_ahead, WIDTH, FIRST)
        first_down = load_right_operand(down_ahead, FIRST, WIDTH)
        hidden, shift = bias_rows(up_bias, TILE, FIRST), bias_rows(down_bias, TILE, WIDTH)
    wait_for_inputs(OVERLAP)

    mixed = _convolve(h_in, x, y, columns, taps, RUN, SHAPE)
    rows, columns = stream_places(TILE, WIDTH)
    runs = tl.program_id(0) * RUNS + rows // RUN
    x, y = _run_start(runs, RUN, SHAPE)
    x += rows % RUN
    own = (tl.minimum(x, SHAPE.corners_x - 1) * SHAPE.corners_y + y) * WIDTH + columns
    exists = (x < SHAPE.corners_x) & (runs < _runs(RUN, SHAPE))
    if AHEAD:
        stream = load_stream(h_in + own)
    inputs = to_half(mixed).reshape(RUNS, WIDTH, RUN).permute(0, 2, 1).reshape(TILE, WIDTH)
    if AHEAD:
        hidden = twice_gelu(tl.dot(inputs, first_up, hidden))
        stream = tl.dot(hidden.to(tl.float16), first_down, stream + shift)
    else:
        stream = load_stream(h_in + own) + bias_rows(down_bias, TILE, WIDTH)
    stream = add_mlp(stream, inputs, up, up_bias, down, FIRST, SHAPE.hidden, SLICE, STAGES)
    store_stream(h_out + origin + own, stream, exists)


@triton.jit
def forecast(
    h: tl.tensor,
    cache: tl.tensor,  # (trajectory, part, patch, column) in fragment order. The gate comes last
    weight: tl.tensor,
    weight_ahead: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    gate_bias: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    SLICE: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One part of the central forecast, or the gate, from the tokens at each patch's corners.

    The forecast still lacks its gains, and has its mean.
    """
    COLUMNS: tl.constexpr = SHAPE.columns
    INPUTS: tl.constexpr = 4 * SHAPE.width
    release_next(OVERLAP and EARLY)
    trajectory = tl.program_id(1).to(tl.int64)
    tile, part = tl.program_id(0) // (SHAPE.parts + 1), tl.program_id(0) % (SHAPE.parts + 1)
    x, y = position(tile * TILE + tl.arange(0, TILE)[:, None], SHAPE.patches, SHAPE.patches_y)
    h += trajectory * (SHAPE.tokens * SHAPE.width)
    cache += ((trajectory * (SHAPE.parts + 1) + part) * SHAPE.patch_slots + tile * TILE) * COLUMNS
    sums = bias_rows(bias + part * COLUMNS, TILE, COLUMNS)
    if AHEAD:
        weights = load_right_operand(weight_ahead + part * (INPUTS * COLUMNS), INPUTS, COLUMNS)
        gate_weights = matrix_rows(gate, 0, COLUMNS, COLUMNS)
        gate_sums = bias_rows(gate_bias, TILE, COLUMNS)
    wait_for_inputs(OVERLAP)
    if AHEAD:
        sums = tl.dot(_corners(h, x, y, 0, INPUTS, SHAPE), weights, sums)
    else:
        for first in tl.range(0, INPUTS, SLICE, num_stages=STAGES):
            weights = matrix_rows(weight, part * INPUTS + first, SLICE, COLUMNS)
            sums = tl.dot(_corners(h, x, y, first, SLICE, SHAPE), weights, sums)
    if part == SHAPE.parts:
        if not AHEAD:
            gate_weights = matrix_rows(gate, 0, COLUMNS, COLUMNS)
            gate_sums = bias_rows(gate_bias, TILE, COLUMNS)
        store_fragments(cache, tl.dot(twice_gelu(sums).to(tl.float16), gate_weights, gate_sums))
    else:
        store_fragments(cache, sums)


@triton.constexpr_function
def _runs(run: int, shape: CompactShape) -> int:
    return -(-shape.corners_x // run) * shape.corners_y


@triton.jit
def _run_start(
    runs: tl.tensor, RUN: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    x, y = position(runs, _runs(RUN, SHAPE), SHAPE.corners_y)
    return x * RUN, y


@triton.jit
def _convolve(
    h: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    columns: tl.tensor,
    taps: tl.tuple,
    RUN: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """For the runs that start at x and y. Further axes of the result count along a run."""
    near, results = (), ()
    for step in tl.static_range(RUN + 2):
        for across in tl.static_range(3):
            token, exists = token_at(x + (step - 1), y + (across - 1), SHAPE)
            near += (tl.load(h + (token * SHAPE.width + columns), exists, 0.0),)  # type: ignore[assignment]
        if step >= 2:
            total = tl.zeros(x.shape, tl.float32)
            for tap in tl.static_range(9):
                total = tl.fma(near[3 * (step - 2) + tap], taps[tap], total)
            results += (total,)  # type: ignore[assignment]
    return _stack(results, 0, 1, RUN)


@triton.jit
def _stack(
    parts: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Every STEP-th of COUNT tensors, along new axes of size 2."""
    if STEP == COUNT:
        stacked = parts[FIRST]
    else:
        even = _stack(parts, FIRST, 2 * STEP, COUNT)
        stacked = tl.join(even, _stack(parts, FIRST + STEP, 2 * STEP, COUNT))
    return stacked


@triton.jit
def _features(
    context: tl.tensor,
    gains: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """COUNT features of each token. In order they are (frame, channel, 2, 2, side, side).

    Every frame but the last is replaced by the change from it to the next.
    """
    SIDE: tl.constexpr = SHAPE.side
    PLANE: tl.constexpr = SHAPE.grid_x * SHAPE.grid_y
    # Neighbouring threads read neighbouring cells: see `to_lines`.
    lines = first // SIDE + tl.arange(0, COUNT // SIDE)[:, None]
    along = tl.arange(0, TILE * SIDE)[None, :]
    x, y = position(tl.program_id(0) * TILE + along // SIDE, SHAPE.tokens, SHAPE.corners_y)
    x, y, exists = patch_at(x + lines // (2 * SIDE) % 2 - 1, y + lines // SIDE % 2 - 1, SHAPE)
    x, exists_x = cell_along(x, lines % SIDE, SHAPE.grid_x, SHAPE.wraps_x, SHAPE)
    y, exists_y = cell_along(y, along % SIDE, SHAPE.grid_y, SHAPE.wraps_y, SHAPE)
    field = lines // (4 * SIDE)
    exists &= exists_x & exists_y & (field < SHAPE.context * SHAPE.given)
    changes = field < (SHAPE.context - 1) * SHAPE.given
    cells = context + (field * PLANE + x * SHAPE.grid_y + y)
    later = tl.load(cells + tl.where(changes, SHAPE.given * PLANE, 0), exists, 0.0)
    # A gain for each feature, since a smaller load would make the threads exchange their values.
    gain = tl.load(gains + lines * SIDE + along % SIDE)
    values = (later - tl.load(cells, exists & changes, 0.0)) * gain
    return to_lines(to_half(values), SIDE)


@triton.jit
def _corners(
    h: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """COUNT of the values at a patch's corners, which in order are (2, 2, width)."""
    values = first + tl.arange(0, COUNT)[None, :]
    corner = values // SHAPE.width
    token, _ = token_at(x + corner // 2, y + corner % 2, SHAPE)
    return tl.load(h + (token * SHAPE.width + values % SHAPE.width))
