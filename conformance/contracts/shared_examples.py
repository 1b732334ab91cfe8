"""Builds the examples of the shared clauses from a kind's `tour` and `showcase`."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from pytest_sema.conformance.contract import Contract, Example, Limits
from pytest_sema.conformance.contracts.sized_texts import list_threshold_texts
from pytest_sema.conformance.literals import get_noise_text
from pytest_sema.conformance.program import Step, advance, close
from pytest_sema.conformance.shapes import Role, Shape
from pytest_sema.conformance.values import Json
from pytest_sema.strategies.names import IdFamily, build_id_families
from pytest_sema.strategies.payloads import EDGE_CASE_TEXTS, EDGE_CASE_VALUES

FEW_ROWS = 4
DEFAULT_ROW_COUNT = 1_100
CONTENT_ROLES = (Role.TEXT, Role.PAYLOAD, Role.UNKNOWN)
# Likely names of a store's own files, keys and fields, and JavaScript's built-in properties.
RESERVED_NAMES = ("index", "lock", "meta", "tmp", "json", "constructor", "__proto__")
_FIRST_THRESHOLD_NUMBER = 100
_UNKNOWN_NAMES = ("_private", "$meta", "a.b", "version", "updatedAt", "created_at", "data")
type Programs = Iterator[Sequence[Step]]


@attrs.frozen
class SharedExamples:
    contract: Contract

    def collect_roles(self) -> set[Role]:
        """Return the roles of the values that the showcase sends."""
        return {*self._list_roles(step) for step in self.contract.showcase}

    def _list_roles(self, step: Step) -> list[Role]:
        roles = []

        def record_role(role: Role, value: Json) -> Json:
            roles.append(role)
            return value

        self.contract.transform_step(step, record_role)
        return roles

    def _rename_steps(self, steps: Iterable[Step], family: IdFamily) -> list[Step]:
        names = dict(zip("abst", family.ids + family.scopes, strict=True))
        # Programs that share no name can share a store, which saves opening one for each.
        suffix = zlib.crc32(ascii(family).encode())

        def rename(role: Role, name: str) -> str:
            return names.get(name, f"{name}{suffix}")

        return [self.contract.rename_step(step, rename) for step in steps]

    def _number_steps(self, steps: Iterable[Step], number: int) -> list[Step]:
        family = IdFamily("", (f"a{number}", f"b{number}"), (f"s{number}", f"t{number}"))
        return self._rename_steps(steps, family)

    def build_ordinary_names(self, limits: Limits) -> Programs:
        names = ["-", "_", "0", "-_" * 32, "Z" * 64, "9" * 64]
        scopes = [" ", "a b:c/d.e", "%_*?[", "a\\'\"", "\u00e9" * 32, "\U0001f600" * 16]
        for name, scope in zip(names, scopes, strict=True):
            yield self._rename_steps(
                self.contract.showcase, IdFamily("", (name, "b"), (scope, "t"))
            )
        for word in RESERVED_NAMES:
            yield self._rename_steps(self.contract.showcase, IdFamily("", (word, "b"), (word, "t")))

    def build_unknown_fields(self, limits: Limits) -> Programs:
        yield self.contract.showcase
        yield self._number_steps(map(self._add_unknown_fields, self.contract.showcase), 0)

    def _add_unknown_fields(self, step: Step) -> Step:
        """Add `_UNKNOWN_NAMES` to each record of `step` that already has an unknown field."""

        def widen(shape: Shape, value: Json) -> Json:
            if not isinstance(shape, dict) or not isinstance(value, dict):
                return value
            declared = {key.rstrip("?"): inner for key, inner in shape.items()}
            names = _UNKNOWN_NAMES if value.keys() - declared.keys() else ()
            added = {name: "kept" for name in names if name not in declared}
            return added | {
                key: widen(declared.get(key, Role.UNKNOWN), field_value)
                for key, field_value in value.items()
            }

        return attrs.evolve(step, args=widen(self.contract.commands[step.op].shape, step.args))

    def build_similar_names(self, limits: Limits) -> Programs:
        for family in build_id_families():
            yield self._rename_steps(self.contract.tour, family)

    def build_payloads(self, values: Sequence[Json], texts: Sequence[str]) -> Programs:
        """Yield one program for each value, placed in every payload position."""
        for number, (value, text) in enumerate(zip(values, itertools.cycle(texts))):
            content = {Role.TEXT: text, Role.PAYLOAD: value, Role.UNKNOWN: value}
            steps = self._number_steps(self.contract.showcase, number)
            yield [self.contract.transform_step(step, content.get) for step in steps]

    def build_edge_payloads(self, limits: Limits) -> Programs:
        yield from self.build_payloads(EDGE_CASE_VALUES, EDGE_CASE_TEXTS)
        # Python compares these as equal, so a store that skips unchanged writes keeps the first.
        numbers, booleans = (
            self.build_payloads([[0, 1]], ["text"]),
            self.build_payloads([[False, True]], ["text"]),
        )
        last_write = max(
            index
            for index, step in enumerate(self.contract.showcase)
            if self.contract.is_write(step)
        )
        yield [*next(numbers), *next(booleans)[last_write:]]

    def _substitute_values(self, value: Json, roles: Sequence[Role]) -> Iterator[list[Step]]:
        """Yield the showcase for each n, with `value` in each step's nth position of `roles`."""
        for position in itertools.count():
            steps = [
                self.contract.transform_step(step, _replace_nth(position, roles, value))
                for step in self.contract.showcase
            ]
            if steps == list(self.contract.showcase):
                return
            yield steps

    def build_large_values(self, limits: Limits) -> Programs:
        # The segments differ, which detects chunks that are reassembled in the wrong order.
        text = "".join(character * (limits.payload_bytes // 12 - 1) for character in "abcdefghijkl")
        variants = [
            self._add_distinct_suffixes(steps, text)
            for steps in self._substitute_values(text, CONTENT_ROLES)
        ]
        variants += itertools.islice(
            self._substitute_values([0] * min(1_100, limits.payload_bytes // 2), CONTENT_ROLES[1:]),
            1,
        )
        yield from (self._number_steps(steps, number) for number, steps in enumerate(variants))
        # Three bytes per character, so that a power-of-two chunk boundary splits a character.
        multibyte = next(
            self._substitute_values("\u4e2d" * (limits.payload_bytes // 6), CONTENT_ROLES)
        )
        yield self._number_steps(multibyte, len(variants))
        # A limit may apply only after compression.
        incompressible = next(self._substitute_values(get_noise_text()[: len(text)], CONTENT_ROLES))
        yield self._number_steps(incompressible, len(variants) + 1)
        # Over 1 MiB in one scope, which a store may be keeping in one value.
        first = next(self._substitute_values(text, CONTENT_ROLES))
        keys = (IdFamily("", (f"big{number}", "b"), ("s", "t")) for number in range(5))
        yield self._add_distinct_suffixes([*self._rename_steps(first, key) for key in keys], text)
        yield from self._build_threshold_programs(limits)

    def _build_threshold_programs(self, limits: Limits) -> Programs:
        """Send each threshold text through every write path, rotating over the fields."""
        # One group's texts get one field and names of one length, so only their padding differs.
        numbers = itertools.count(_FIRST_THRESHOLD_NUMBER)
        for position, texts in enumerate(list_threshold_texts(limits.payload_bytes)):
            for text in texts:
                steps = [self._set_content(step, position, text) for step in self.contract.showcase]
                yield self._number_steps(steps, next(numbers))

    def _set_content(self, step: Step, position: int, text: str) -> Step:
        """Put `text` in the content field at `position`, modulo the number of such fields."""
        field_count = sum(role in CONTENT_ROLES for role in self._list_roles(step))
        replace = _replace_nth(position % (field_count or 1), CONTENT_ROLES, text)
        return self.contract.transform_step(step, replace)

    def _add_distinct_suffixes(self, steps: Sequence[Step], text: str) -> list[Step]:
        """Append a different digit to each occurrence of `text`."""
        digits = itertools.cycle("0123456789")

        def add_suffix(role: Role, value: Json) -> Json:
            return text + next(digits) if value is text else value

        return [self.contract.transform_step(step, add_suffix) for step in steps]

    def build_many_rows(self, limits: Limits) -> Programs:
        assert self.contract.bulk is not None
        # A few rows first, so that a fault unrelated to volume is attributed to its own clause.
        yield self.contract.bulk(FEW_ROWS)
        yield self.contract.bulk(DEFAULT_ROW_COUNT)

    def _build_reads(self, steps: Sequence[Step]) -> list[Step]:
        return [step for step in self.contract.audit(steps) if not self.contract.is_write(step)]

    def _follow_each_write(self, follow_up: Callable[[list[Step]], list[Step]]) -> list[Step]:
        """Return the tour's writes, each followed by `follow_up(the reads of what it wrote)`."""
        steps: list[Step] = []
        for write in filter(self.contract.is_write, self.contract.tour):
            steps += [write, *follow_up(self._build_reads([write]))]
        return steps

    def build_cross_handle(self, limits: Limits) -> Programs:
        def read_on_both_handles(reads: list[Step]) -> list[Step]:
            return [step.with_handle(handle) for step in reads for handle in (0, 1)]

        # Read before anything is written too: a handle may cache that a key was missing.
        initial_reads = self._build_reads(self.contract.tour)
        program = [
            *read_on_both_handles(initial_reads),
            *self._follow_each_write(read_on_both_handles),
        ]
        for number, pattern in enumerate([(0, 1), (0, 0, 1), (1, 0, 0)]):
            handles = itertools.cycle(pattern)
            steps = [
                step.with_handle(next(handles)) if self.contract.is_write(step) else step
                for step in program
            ]
            yield self._number_steps(steps, number)

    def build_reopen(self, limits: Limits) -> Programs:
        yield self._follow_each_write(lambda reads: [close(), *reads])
        if (claims := self.contract.claims) and not limits.real_time:
            elapsed_ms = limits.latest_live_ms * 7 // 8
            start = [
                claims.make_step("a", "h"),
                advance(elapsed_ms),
                close(),
                claims.make_step("a", "x"),
            ]
            yield [
                *start,
                advance(limits.earliest_free_ms - elapsed_ms),
                claims.make_step("a", "z"),
            ]

    def build_argument_programs(self, nones: Sequence[Step]) -> Programs:
        """Every write path, refusals included, by a caller that reuses its arguments."""
        for steps in (self.contract.showcase, self.contract.tour, nones):
            # No step reads the data back, so that a kept reference is left to its own clause.
            writes = filter(self.contract.is_write, steps)
            yield [attrs.evolve(step, scramble_arguments=True) for step in writes]

    def build_aliasing(self, **flag: bool) -> Example:
        def scramble(step: Step) -> list[Step]:
            reread = [] if self.contract.is_write(step) else [step]
            return [attrs.evolve(step, **flag), *reread]  # type: ignore[arg-type]

        # The reads come first too, since an empty result may be one shared list.
        reads = itertools.filterfalse(self.contract.is_write, self.contract.showcase)
        steps = [*scramble(step) for step in (*reads, *self.contract.showcase)]
        return steps + self.contract.audit(steps)


def _replace_nth(position: int, roles: Sequence[Role], value: Json) -> Callable[[Role, Json], Json]:
    positions = itertools.count()
    return lambda role, old: value if role in roles and next(positions) == position else old
