"""Drawing cosmic-ray's mutants of the reference.

Mutants are ranked by a hash of their line, and sample N is the Nth slice of that ranking. So
samples share no mutant, and an edit to the reference changes only the mutants of the edited lines.
"""

import ast
import hashlib
from collections import Counter
from pathlib import Path

import attrs
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

REFERENCE = Path(__file__).parents[3] / "reference"


@attrs.frozen
class Mutant:
    file: str
    line: int
    original_line: str
    mutated_line: str
    source: str = attrs.field(repr=False)

    @property
    def name(self):
        return f"{self.file}: {self.mutated_line or f'without {self.original_line}'}"


def _find_annotation_spans(source):
    """Yields the spans of annotations, where a mutation does not change behaviour."""
    for node in ast.walk(ast.parse(source)):
        hints = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.TypeAlias):
            hints.append(node.value)
        for hint in hints:
            if hint is not None:
                yield (hint.lineno, hint.col_offset), (hint.end_lineno, hint.end_col_offset)


def _would_not_parse(node):
    """cosmic-ray treats every `/`, `*` and `**` as arithmetic, and puts `not` before a `:=`."""
    if node.type == "operator":
        return node.value in ("/", "*", "**") and node.parent.type not in ("term", "power")
    return node.type == "if_stmt" and node.children[1].type == "namedexpr_test"


def _find_mutations(file, operators):
    source = (REFERENCE / file).read_text(encoding="utf-8")
    lines, hints, key_counts = source.split("\n"), list(_find_annotation_spans(source)), Counter()
    nodes = list(ast_nodes(get_ast(source)))
    for name, operator in operators.items():
        positions = (
            (node, start) for node in nodes for start, _ in operator.mutation_positions(node)
        )
        for occurrence, (node, position) in enumerate(positions):
            if not _would_not_parse(node) and not any(
                span_start <= position < span_end for span_start, span_end in hints
            ):
                key = f"{file} {name} {lines[position[0] - 1].strip()}"
                key_counts[key] += 1
                rank = hashlib.sha256(f"{key} {key_counts[key]}".encode()).digest()
                yield rank, file, source, operator, occurrence, position[0]


def _make_mutant(file, source, operator, occurrence, line):
    mutated = mutate_code(source, operator, occurrence)
    before, after = source.split("\n"), mutated.split("\n")
    mutated_line = after[line - 1].strip() if len(before) == len(after) else ""
    return Mutant(file, line, before[line - 1].strip(), mutated_line, mutated)


def draw_sample(files, sample, size):
    """Returns the sample, and the total number of mutants."""
    classes = {name: plugins.get_operator(name) for name in plugins.operator_names()}
    operators = {
        name: operator_class()
        for name, operator_class in classes.items()
        if not operator_class.arguments()
    }
    mutations = sorted(
        (mutation for file in files for mutation in _find_mutations(file, operators)),
        key=lambda s: s[0],
    )
    return [
        _make_mutant(*mutation[1:]) for mutation in mutations[sample * size : (sample + 1) * size]
    ], len(mutations)
