"""Works out which axis of an array is which, and refuses to guess between two readings."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.files import AXES
from runtime.readers.formats.store import Variable
from runtime.readers.layout.fields import size
from runtime.readers.layout.roles import (
    CHANNEL,
    ROLES,
    TIME,
    TRAJECTORY,
    VERTICAL,
    Order,
    X,
    Y,
    axes_flag,
    order_from_letters,
    swapped,
)

# The orders that arrays come in. x is before y, and trajectories before time.
SPELLINGS = "ntcxy ntxyc nctxy nxytc ncxyt ntxy tcxy txyc nxyt txy xyt cxy xyc xy"
ORDERS = [order_from_letters(letters) for letters in SPELLINGS.split()]
FEW = 4  # with no engine to go by, an axis no longer than this is neither a grid's side nor time


@dataclass(frozen=True)
class Evidence:
    known: Order  # for each axis, what its name says
    lengths: Mapping[str, int]  # of the arrays that look like the coordinates of time and space
    convention: Order  # of the data set that the file looks like, if any
    spec: Spec | None
    check: Callable[[Order], object]  # raises if the channels do not fit


def order_from_flag(variable: Variable, order: Order) -> Order:
    """`--axes` for one array. Axes of length 1 may be left out."""
    spare = [axis for axis, length in enumerate(variable.shape) if length == 1]
    extra = len(variable.shape) - len(order)
    if not 0 <= extra <= len(spare):
        raise InputError(f"{axes_flag(order)} names {len(order)} axes, but {_shape(variable)}")
    options = [
        _padded_order(order, variable, drop) for drop in itertools.combinations(spare, extra)
    ]
    # Of the ways to leave axes out, take one that makes the grid and time no axis of length 1.
    return max(options, key=lambda o: sum(size(variable, o, r) > 1 for r in (X, Y, TIME)))


def infer(variable: Variable, evidence: Evidence) -> Order:
    spec = evidence.spec
    if len(variable.shape) == 5 and evidence.lengths.get(VERTICAL) in variable.shape[2:]:
        raise InputError(
            f"{_shape(variable)} and a z coordinate, but the grid must be 2-D; save one level, "
            "or pass --axes to read each level as a channel"
        )
    usual = _usual(variable, evidence)
    if spec and usual and not evidence.lengths:  # a folder may have thousands of such files
        with contextlib.suppress(InputError):
            return _fitting_engine(variable, usual, evidence, spec)[0]
    readings = _readings(variable, evidence)
    readings = [*usual, *(order for order in readings if order not in usual)]
    if not readings:
        raise InputError(
            f"{_shape(variable)}, which is not frames of a 2-D grid; save it with the five axes "
            f"{AXES}, or choose another array with --fields"
        )
    if spec and (len(readings) > 1 or not any(evidence.known)):
        readings = _fitting_engine(variable, readings, evidence, spec)
    contradicted = []
    for role, length in evidence.lengths.items():
        # Some data sets store the edges of the cells, or one time more than there are frames.
        fitting = [o for o in readings if length - size(variable, o, role) in (0, 1)]
        contradicted += [role] * (not fitting and length in variable.shape and role != VERTICAL)
        readings = fitting or readings
    if spec and {X, Y} <= set(contradicted):  # it fits only if x and y are not what the file says
        raise wrong_grid(variable, [], spec)
    if readings[0] in usual:
        return readings[0]
    if contradicted and not spec and set(evidence.lengths) == {TIME, X} and len(variable.shape) < 4:
        raise InputError(
            f"{_shape(variable)} with coordinates for time and x alone, but the grid must be 2-D"
        )
    frames = spec.context if spec else FEW + 1
    readings = [o for o in readings if size(variable, o, TIME) >= frames] or readings
    readings = [o for o in readings if min(_grid(variable, o)) > FEW] or readings
    distinct = {_roles_of_long_axes(variable, order): order for order in reversed(readings)}
    if len(distinct) > 1:
        options = [order for order in readings if order in distinct.values()]
        remedy = f"pass {' or '.join(map(axes_flag, options[:4]))}"
        if contradicted or any(len(set(o) - {""}) < len(o) - o.count("") for o in options):
            remedy = "name its dimensions in the file, as NetCDF does"
        raise InputError(f"{_shape(variable)}, which can be read in more than one way; {remedy}")
    return readings[0]


def explain(variable: Variable, order: Order, evidence: Evidence) -> str:
    """A note on an inferred order, unless the axes' names or the usual order give it."""
    shape, roles = variable.shape, _roles_of_long_axes(variable, order)
    if roles == _roles_of_long_axes(variable, evidence.known):
        return ""
    doubtful = len(shape) == 5 and not evidence.spec and shape[4] < min(shape[2:4])
    if roles == tuple(filter(roles.__contains__, ROLES)) and not (doubtful or any(evidence.known)):
        return ""
    if len(set(roles)) < len(roles):  # which no flag can say
        return f"{_shape(variable)}, and its axes are read as ({', '.join(order)})."
    return f"{_shape(variable)}, and is read as {axes_flag(order)}. Use that flag to change it."


def wrong_grid(variable: Variable, readings: list[Order], spec: Spec) -> InputError:
    """`readings` are those that the file leaves open."""
    turned = [order for order in readings if _grid(variable, order) == spec.grid[::-1]]
    remedy = "regrid the data, or train on its grid"
    return InputError(
        f"{_shape(variable)}, but this engine takes a {spec.grid[0]}×{spec.grid[1]} grid: {AXES} = "
        f"(any, {spec.context} or more, {', '.join(map(str, spec.frame_shape))}); "
        + (f"if x and y are swapped, pass {axes_flag(swapped(turned[0]))}" if turned else remedy)
    )


def _fitting_engine(
    variable: Variable, readings: list[Order], evidence: Evidence, spec: Spec
) -> list[Order]:
    on_grid = [order for order in readings if _grid(variable, order) == spec.grid]
    if not on_grid:
        raise wrong_grid(variable, [] if {X, Y} & set(evidence.known) else readings, spec)
    fitting, refusals = [], []
    for order in on_grid:
        try:
            evidence.check(order)
            fitting.append(order)
        except InputError as error:
            refusals.append(f"{_shape(variable)}. Read as {axes_flag(order)}, {error}")
    if not fitting:
        raise InputError(refusals[0])
    return fitting


def _usual(variable: Variable, evidence: Evidence) -> list[Order]:
    """The order that is taken whenever it fits, whatever else does."""
    shape = variable.shape
    if any(evidence.known):
        return []
    if evidence.convention and len(evidence.convention) == len(shape):
        return [evidence.convention]
    if len(shape) == 4 and evidence.spec and shape[1:] == evidence.spec.frame_shape:
        return [order_from_letters("tcxy")]
    if len(shape) == 5 and (evidence.spec or shape[4] >= min(shape[2:4])):
        return [ROLES]
    return (
        [order_from_letters("ntxyc")]
        if len(shape) == 5 and shape[4] <= FEW < min(shape[2:4])
        else []
    )


def _readings(variable: Variable, evidence: Evidence) -> list[Order]:
    known, shape = evidence.known, variable.shape
    # Of two axes with one role, such as a trajectory and its only member, the longer has it.
    owners = {known[a]: a for a in sorted(range(len(shape)), key=lambda a: (shape[a], -a))}
    kept = [axis for role, axis in owners.items() if role in ROLES]
    spare = [axis for axis, length in enumerate(shape) if length == 1 and axis not in kept]
    if X in known or Y in known:
        return _completions(variable, known, spare)
    orders = ORDERS
    if evidence.lengths.get(X, 0) != evidence.lengths.get(Y, 0) and {X, Y} <= set(evidence.lengths):
        orders = [*orders, *map(swapped, orders)]
    elif not (evidence.spec or evidence.lengths or any(known)):
        orders = [order for order in orders if len(order) < 5 or order[1] == TIME]
    # Axes of length 1 keep their place in an order if there is one that gives each a role.
    readings: list[Order] = []
    for drop in ([], spare) if spare else ([],):
        if drop and readings and not evidence.spec:
            break
        for order in (order for order in orders if len(order) == len(shape) - len(drop)):
            full = _padded_order(order, variable, drop)
            pairs = list(zip(known, full, strict=True))
            agrees = all(k not in ROLES or k == r for k, r in pairs)
            agrees &= not {(VERTICAL, TIME), (VERTICAL, TRAJECTORY)} & set(pairs)
            if agrees and (evidence.spec or min(_grid(variable, full)) > 1):
                readings.append(full)
    return readings or (_completions(variable, known, spare) if any(known) else [])


def _completions(variable: Variable, known: Order, spare: list[int]) -> list[Order]:
    """Every way to give the axes that have no role the roles that have no axis."""
    free = [a for a, role in enumerate(known) if role not in ROLES and a not in spare]
    missing = [role for role in (TIME, *ROLES[:1], *ROLES[2:]) if role not in known]
    readings = []
    for roles in itertools.permutations(missing, len(free)):
        given = dict(zip(free, roles, strict=True))
        order = tuple("" if a in spare else given.get(a, k) for a, k in enumerate(known))
        if X in order and Y in order and all(order.count(role) < 2 for role in (TIME, X, Y)):
            readings.append(order)
    layered = [a for a in free if known[a] == VERTICAL]
    if layered and X in known and Y in known:
        stacked = [axes_flag(order) for order in readings if order[layered[0]] == CHANNEL]
        raise InputError(
            f"{_shape(variable)}, but the grid must be 2-D; save one {variable.dims[layered[0]]}"
            + (f", or pass {stacked[0]} to read each as a channel" if stacked else "")
        )
    return readings


def _padded_order(order: Order, variable: Variable, drop: tuple[int, ...] | list[int]) -> Order:
    roles = iter(order)
    return tuple("" if axis in drop else next(roles) for axis in range(len(variable.shape)))


def _roles_of_long_axes(variable: Variable, order: Order) -> Order:
    return tuple(role for role, length in zip(order, variable.shape, strict=True) if length > 1)


def _grid(variable: Variable, order: Order) -> tuple[int, int]:
    return size(variable, order, X), size(variable, order, Y)


def _shape(variable: Variable) -> str:
    dims = f" = ({', '.join(dim or '?' for dim in variable.dims)})" if variable.dims else ""
    return f"{variable.name or 'the array'} has shape {variable.shape}{dims}"
