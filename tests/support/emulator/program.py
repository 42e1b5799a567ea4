"""Reads PTX text into kernels."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

_DECLARATION = (
    r"(?:\.align \d+ )?\.[a-z](\d+) (?:\.ptr (?:\.global )?\.align \d+ )?(\w+)(?:\[(\d+)\])?"
)


@dataclass(slots=True)
class Instruction:
    text: str
    guard: str | None  # a predicate register, perhaps after "!"
    opcode: str
    operands: list  # a name or a number, a list for {a, b}, and (base, offset) for [base + offset]
    execute: object = None  # set when it first runs


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: dict  # the bytes of each, in order
    code: list
    labels: dict
    shared_arrays: dict  # the bytes of each static one
    required_threads: int | None


@functools.cache
def load(image, symbol):
    """A kernel of an image that the driver would load: PTX, or a cubin that was compiled here."""
    text = re.sub(r"[ \t]+", " ", re.sub(r"//.*", "", ptx_of(image, symbol)))
    return _kernel(next(each for each in text.split(".entry ") if each.startswith(f"{symbol}(")))


def ptx_of(image, symbol):
    """In Triton's cache, each cubin lies beside the PTX that it was assembled from."""
    if not image.startswith(b"\x7fELF"):
        return image.decode()
    from triton import knobs

    for path in Path(knobs.cache.dir).glob(f"*/{symbol}.cubin"):
        if path.stat().st_size == len(image) and path.read_bytes() == image:
            return path.with_suffix(".ptx").read_text()
    raise LookupError(f"Triton's cache lacks this cubin of {symbol}; export the engine here")


def _kernel(text):
    header, body = text.split("{", 1)
    code, labels = [], {}
    for statement in body.split(";"):
        *names, rest = re.split(r":\s", statement + " ")
        labels |= {name.split()[-1]: len(code) for name in names}
        rest = " ".join(rest.lstrip("{} \n").split())
        if rest and not rest.startswith("."):
            guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", rest).groups()
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^, ]+", operands)
            code.append(Instruction(rest, guard, opcode, list(map(_operand, operands))))
    threads = re.search(r"\.reqntid (\d+)", header)
    return Kernel(
        header[: header.index("(")],
        _sizes("param", header),
        code,
        labels,
        _sizes("shared", body),
        threads and int(threads[1]),
    )


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return base, int(offset or 0)
    return text


def _sizes(space, text):
    found = re.findall(rf"\.{space} {_DECLARATION}", text)
    return {name: int(bits) // 8 * int(count or 1) for bits, name, count in found}
