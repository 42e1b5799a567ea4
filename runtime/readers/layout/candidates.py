"""Which of a file's arrays are fields, what their channels are called, and why others are not."""

import itertools
import math
from collections import Counter

from runtime.errors import InputError
from runtime.readers.formats.store import EMPTY_UNITS, Store, Variable
from runtime.readers.layout import conventions, fields
from runtime.readers.layout.conventions import Layout
from runtime.readers.layout.dimensions import Dimensions
from runtime.readers.layout.fields import MOST_CHANNELS, Field, size
from runtime.readers.layout.request import Request
from runtime.readers.layout.roles import (
    CHANNEL,
    SPACE,
    TIME,
    TRAJECTORY,
    Order,
    on_earth,
    usual_role,
)

BOUNDS = "it holds the bounds of {}"
COORDINATE = "it is a coordinate that is not needed"
HELPERS = {"bounds": BOUNDS, "climatology": BOUNDS, "coordinates": COORDINATE}
UNITS_KEYS = ("units", "Units", "UNITS", "unit", "Unit")
STATIC = "it has no time axis; name it in --fields to read it"
NOT_FRAMES = (
    "the file has an array called frames, which is read alone unless --fields names another"
)


def is_output(store: Store) -> bool:
    return {"uncertainty", "step", "trusted"} <= set(store.members())


class Candidates:
    """The arrays that may be fields. `main` is the one whose axes the others must share."""

    def __init__(self, store: Store, layout: Layout, group: str, request: Request) -> None:
        self.layout, self.request, self.predicted = layout, request, is_output(store)
        self.left_out = dict(layout.skipped)
        words = request.fields or fields.engine_names(request.spec)
        self.asked = [hit for word in words for hit in fields.arrays_named(layout.variables, word)]
        gridded = self._gridded()
        self.name, self.convention = layout.name, Order()
        if not self.name:
            self.name, self.convention = conventions.by_shapes(store.format, group, gridded)
        if self.name == "PDEBench":
            places = {name: index for index, name in enumerate(conventions.PDEBENCH_FLOW)}
            gridded.sort(key=lambda variable: places.get(variable.base.casefold(), len(places)))
        self.pool = fields.select_named(gridded, words)
        self.left_out |= {v.name: fields.UNASKED for v in gridded if v not in self.pool}
        # Of several grids, as where winds are staggered, that with the most values.
        weights = Counter[tuple[str, ...]]()
        for variable in () if request.as_release_0_3 else self.pool:
            weights[variable.dims[-2:]] += variable.size * bool(variable.dims)
        self.main = main = layout.frames or max(
            self.pool, key=lambda v: (max(weights[v.dims[-2:]], v.size), v.size, len(v.shape))
        )
        if not main.size:
            raise InputError(f"{main.name or 'the array'} is empty, with shape {main.shape}")
        self.axes = Dimensions(store, layout, main, request.as_release_0_3)

    def _gridded(self) -> list[Variable]:
        variables, left_out = self.layout.variables, self.left_out
        helpers = {
            name: reason.format(variable.name)
            for variable in reversed(variables)
            for key, reason in HELPERS.items()
            for name in variable.text(key).split()
        }
        scales = {name for v in variables for name in itertools.chain(*v.scales)}
        scales |= {v.name for v in variables if v.dims == (v.base,)}
        for v in variables:
            unasked = v.dims and v not in self.asked and not self.request.as_release_0_3
            if v.base in helpers or v.name in scales or (unasked and on_earth(v.base, v.attrs)):
                left_out[v.name] = helpers.get(v.base, COORDINATE)
        arrays = [v for v in variables if len(v.shape) > 1 and v.name not in left_out]
        frames = [v for v in arrays if v.name.casefold() == "frames"]
        others = {v.name.casefold() for v in arrays} - {"frames"}
        if frames and not others & {word.casefold() for word in self.request.fields}:
            left_out |= {variable.name: NOT_FRAMES for variable in arrays}
            arrays = frames
        numeric = [variable for variable in arrays if variable.dtype.kind in "fiu"]
        for v in set(arrays) - set(numeric):
            left_out[v.name] = f"it holds {'text' if v.dtype.kind in 'SUOT' else v.dtype.name}"
        largest = max(arrays or variables, key=lambda v: v.size, default=None)
        if largest is None:
            raise InputError("it holds no arrays")
        complex_field = largest.dtype.kind in "cV" and not (self.request.fields and numeric)
        if complex_field or not (numeric or largest.dtype.kind in "fiu"):
            raise InputError(
                f"{largest.name or 'it'} holds {largest.dtype} values, "
                "but frames must be real numbers"
            )
        return numeric or [largest]

    def fields(self, order: Order) -> list[Field]:
        """Those that lie on the main array's axes, if those have this order."""
        main, found = self.main, []
        for v in self.pool:
            own = order if v is main else self._order_beside(v, order)
            if own is None:
                ours, theirs = (", ".join(map(str, a.dims or a.shape)) for a in (v, main))
                what = "another grid" if len(v.shape) > 2 else "other axes"
                self.left_out[v.name] = (
                    f"it lies on {what}, ({ours}), while {main.name} lies on ({theirs})"
                )
            elif TIME in own or TIME not in order or v in self.asked or self.layout.frames:
                found.append(self._field(v, own, order))
            else:
                self.left_out[v.name] = STATIC
        return found

    def _order_beside(self, variable: Variable, order: Order) -> Order | None:
        main, axes, dims = self.main, self.axes, variable.dims
        if len(variable.shape) < 3 and usual_role(variable.base) in SPACE:
            return None  # a mesh
        if dims and main.dims:
            roles = dict(zip(main.dims, order, strict=True))
            stacked = {dim for dim in dims if axes.role(dim) == CHANNEL or axes.layers(dim)}
            own = tuple(roles.get(dim) or CHANNEL * (dim in stacked) for dim in dims)
            options = [(own, [axes.lengths.get(dim, 1) for dim in dims])]
        else:
            drops = itertools.product(*[((), (role,)) for role in (TRAJECTORY, TIME, CHANNEL, "")])
            orders = (tuple(r for r in order if (r,) not in drop) for drop in drops)
            options = [(o, [size(main, order, role) if role else 1 for role in o]) for o in orders]
        for own, lengths in options:
            if len(own) == len(variable.shape) and set(SPACE) <= set(own):
                sizes = zip(own, variable.shape, lengths, strict=True)
                if self.layout.frames or all(r == CHANNEL or n == m for r, n, m in sizes):
                    return own
        return None

    def _field(self, variable: Variable, own: Order, order: Order) -> Field:
        axes, count = self.axes, size(variable, own, CHANNEL)
        if count > MOST_CHANNELS:
            raise InputError(
                f"it has {count} channels, but the limit is {MOST_CHANNELS}; check --axes"
            )
        names, levels = self._channels(variable, own)
        if self.name == "PDEBench" and variable.base.casefold() == "velocity" and count == 2:
            names = [f"{variable.base}_x", f"{variable.base}_y"]
        runs = axes.named_for(TRAJECTORY, order)
        strides = {
            d: math.prod(map(axes.lengths.__getitem__, runs[i + 1 :])) for i, d in enumerate(runs)
        }
        keys = ("units", EMPTY_UNITS) if self.request.as_release_0_3 else UNITS_KEYS
        units = next(filter(None, map(variable.text, keys)), "")
        relabelled = self.name == "py-pde" or bool(self.request.axes and any(levels))

        def each(*options: list[str]) -> tuple[str, ...]:
            return next(tuple(option) for option in options if len(option) == count)

        return Field(
            variable,
            own,
            each(list(variable.labels), names),
            each(axes.texts("units", "channel_units"), [units] * count),
            each(axes.texts("channel_level"), levels),
            tuple(strides.get(dim, 0) for dim in variable.dims) if len(runs) > 1 else (),
            relabelled,
        )

    def _channels(self, variable: Variable, own: Order) -> tuple[list[str], list[str]]:
        """The name and level of each, with "" for none."""
        axes, dims = self.axes, variable.dims or ("",) * len(own)
        names = ["" if fields.is_placeholder(variable.base) else variable.base]
        levels = axes.levels(variable) or [variable.text("channel_level")]
        for dim, length, role in zip(dims, variable.shape, own, strict=True):
            if role != CHANNEL:
                continue
            labels = axes.texts(dim) if dim else axes.texts("channel", "channels")
            stacked = axes.levels(variable, dim, any(self.request.meaning.levels)) if dim else []
            if len(labels) == length:
                # Our outputs hold frames and its companions. Others may hold several vectors.
                vectors = sum(v.dims == dims for v in self.pool) > 1 and not self.predicted
                stems = names if vectors or len(names) > 1 else [""]
                names = [f"{stem}_{label}" if stem else label for stem in stems for label in labels]
            elif length > 1:
                tags = stacked if len(set(stacked)) == length else list(map(str, range(length)))
                named = stacked or axes.layers(dim) or len(names) > 1
                names = [
                    fields.at_level(n, tag) if n and named else "" for n in names for tag in tags
                ]
            stacked = stacked if len(stacked) == length else [""] * length
            levels = [ours or level for level in levels for ours in stacked]
        return names, levels
