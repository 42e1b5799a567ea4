"""Finds register races in Hopper's machine code (SASS).

A matrix product (HGMMA) runs in the background until a wait retires it. Until then no other
instruction may write its left operand's registers, or touch those of its sums. Triton and ptxas can
both break that rule (triton-lang/triton#9433), and the result then depends on timing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+?)(?:\s+([^;]*?))?\s*;")
_REGISTER = re.compile(r"\bR(\d+)")
# Their first operand that is not a predicate is a source.
_WRITE_PREDICATES_ONLY = re.compile(r"\w*SETP|R2P|FCHK")
_UNKNOWN_JUMPS = ("BRX", "JMP", "JMX", "CALL", "RET")
_MOST_GROUPS = 8  # a wait can leave at most 7 in flight


@dataclass(frozen=True)
class _Instruction:
    address: int
    conditional: bool
    opcode: str
    operands: list[str]

    def __str__(self) -> str:
        return f"`{self.opcode} {', '.join(self.operands)}` at {self.address:#x}"

    @property
    def is_product(self) -> bool:
        return "GMMA" in self.opcode

    def registers(self, index: int, count: int = 1) -> set[int]:
        """The `count` registers from an operand on, or none if it is not a plain register."""
        found = _REGISTER.match(self.operands[index])
        return set(range(int(found[1]), int(found[1]) + count)) if found else set()

    def sums(self) -> set[int]:
        columns = int(self.opcode.split("x")[1])
        return self.registers(0, columns // (4 if ".F16" in self.opcode else 2))

    def left_operand(self) -> set[int]:
        return self.registers(1, 4)

    # A wide operand is aligned to its size, and a product's registers to 4. So the two overlap only
    # if the operand's first register is among the product's, and these name no more than that.

    def touched(self) -> set[int]:
        if self.is_product:
            return self.sums() | self.left_operand()
        return set(map(int, _REGISTER.findall(" ".join(self.operands))))

    def written(self) -> set[int]:
        if self.is_product:
            return self.sums()
        values = [i for i, each in enumerate(self.operands) if not re.fullmatch(r"U?P\w", each)]
        if not values or _WRITE_PREDICATES_ONLY.match(self.opcode):
            return set()
        return self.registers(values[0])


def find(sass: str) -> list[str]:
    """A description of each race in one kernel's listing, on any path through it."""
    code = [
        _Instruction(int(address, 16), bool(guard), opcode, re.findall(r"[^,\s]+", operands))
        for address, guard, opcode, operands in _LINE.findall(sass)
    ]
    if not code:
        return ["its machine code cannot be read, so none can be ruled out"]
    places = {each.address: index for index, each in enumerate(code)}
    races = {}
    for start, product in enumerate(code):
        if not product.is_product:
            continue
        sums, left = product.sums(), product.left_operand()
        if product.operands[3 if left else 2] not in (product.operands[0], "RZ"):
            races[product.address] = f"{product} moves its sums, which this check cannot follow"
        for other in _while_in_flight(code, places, start):
            # Products that add to the same sums take their turns.
            chained = other.is_product and other.sums() == sums
            if other.opcode.startswith(_UNKNOWN_JUMPS):
                races[other.address] = f"{other} leaves while {product} is still running"
            elif other.written() & left or (other.touched() & sums and not chained):
                races[other.address] = f"{other} uses a register that {product} still needs"
    return [races[address] for address in sorted(races)]


def _while_in_flight(
    code: list[_Instruction], places: dict[int, int], start: int
) -> Iterator[_Instruction]:
    """The product at `start`, and all that can run before the wait that retires it."""
    # An instruction, and how many groups of products have been closed from `start` up to it.
    todo, seen = [(start, 0)], set()
    while todo:
        index, groups = state = todo.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        yield (each := code[index])
        certain = not each.conditional
        if each.is_product and certain and "gsb0" in each.operands:
            groups = min(groups + 1, _MOST_GROUPS)
        if each.opcode.startswith("WARPGROUP.DEPBAR"):
            ends = groups > int(each.operands[1], 16)
        elif each.opcode.startswith("BRA"):
            todo.append((places[int(each.operands[-1], 16)], groups))
            ends = each.opcode == "BRA" and len(each.operands) == 1
        else:
            ends = each.opcode == "EXIT" and not each.operands
        if not (ends and certain):
            todo.append((index + 1, groups))
