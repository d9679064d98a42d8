from collections.abc import Callable
from typing import NoReturn

RANK: int
OPERANDS: int
GENERATOR_BYTES: int
SEED_AT: int
SPARE_NORMAL_AT: int
KERNELS: str
FUNCTIONS: str
INTEGER_FUNCTIONS: str
DOUBLE_FUNCTIONS: str
REDUCTIONS: str
WIDE_REDUCTIONS: str
DRAWS: str
RECURRENCES: str
TYPES: str
LAYOUTS: str

def run(
    instruction_set: int, code: bytes, fail: Callable[[int, int], NoReturn], threads: int, passes: int, /
) -> None: ...
def unchanged(facts: tuple[object, ...], memory: bytearray, /) -> bool: ...
def same_words(words_and_owners: tuple[bytes, object], /) -> bool: ...
def call_untraced(function: Callable[..., object], /, *arguments: object) -> object: ...
def instruction_sets() -> list[str]: ...
