"""A data set's time step and grid spacing, and all that is wrong with them."""

from collections.abc import Mapping
from dataclasses import dataclass

from runtime.readers import coordinates
from runtime.readers.coordinates import Step
from runtime.readers.roles import TIME, X, Y
from runtime.readers.series import Series
from runtime.spec import Spec


@dataclass(frozen=True)
class Sampling:
    steps: dict[str, Step]  # by role, where there is one step
    problems: list[str]


def measure(series: Series, spec: Spec | None) -> Sampling:
    steps, problems = {}, []
    for role in (TIME, X, Y):
        if role not in series.coordinates:
            continue
        name = series.first.dimensions.get(role, role)
        step = coordinates.step_of(series.coordinates[role], name)
        if isinstance(step, str):
            problems.append(step)
        elif step and role == TIME and step.size < 0:
            problems.append(f"{name} runs backwards")
        elif step:
            steps[role] = Step(abs(step.size), step.slack, step.units)

    for role in (role for role in (X, Y) if role in steps):
        for part in (part for part in series.parts[1:] if role in part.coordinates):
            if part.coordinates[role] is series.first.coordinates[role]:
                continue
            name = f"the spacing along {role} in {part.title}"
            step = coordinates.step_of(part.coordinates[role], f"{role} in {part.title}")
            if isinstance(step, Step):
                step = Step(abs(step.size), step.slack, step.units)
                found = coordinates.mismatch(name, step, steps[role].size, "", "the first file's")
            else:
                found = [step] if step else []
            if found:
                problems += found
                del steps[role]
                break

    return Sampling(steps, problems + (mismatches(steps, spec) if spec else []))


def mismatches(steps: Mapping[str, Step], spec: Spec) -> list[str]:
    """The steps that are not the model's."""
    problems = []
    if spec.time_step and TIME in steps:
        problems += coordinates.mismatch(
            "the time step", steps[TIME], spec.time_step, spec.time_units, "the model's"
        )
    for role, spacing in zip((X, Y), spec.spacing, strict=False):
        if role in steps:
            name = f"the spacing along {role}"
            problems += coordinates.mismatch(name, steps[role], spacing, "", "the model's")
    return problems
