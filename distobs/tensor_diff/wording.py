"""What the terminal and the HTML page both say about a comparison."""

from __future__ import annotations

from distobs.model.ranks import format_ranks, name_ranks
from distobs.model.text import plural, printable
from distobs.tensor_diff import documents
from distobs.tensor_diff.documents import DiffReport, Figure, Status, TensorComparison

MAX_LABEL = 300
STATUS_WORDS: dict[Status, str] = {
    "identical": "identical",
    "close": "within tolerance",
    "differs": "different",
    "unchecked": "undecided",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
}


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t").replace("\u2028", " ").replace("\u2029", " ")


def with_status(document: DiffReport, *statuses: Status) -> list[TensorComparison]:
    return [tensor for tensor in document["tensors"] if tensor["status"] in statuses]


def label(tensor: documents.TensorIdentity) -> str:
    text = " ".join([tensor["name"], *(f"{key}={value}" for key, value in tensor["tags"].items())])
    return text if len(text) <= MAX_LABEL else f"{text[: MAX_LABEL - 43]}...{text[-40:]}"


def figure(number: Figure, form: str = ".1e") -> str:
    if number is None:
        return "-"
    if isinstance(number, str | int):
        return str(number)
    return format(number, form) if number else "0"


def own_step(tensor: TensorComparison) -> int | None:
    return tensor["step_b"] if tensor["status"] == "only_in_b" else tensor["step"]


def ranks_of(tensor: TensorComparison) -> str:
    """`0`, or `0:0-1` for rank 0 of A against ranks 0 and 1 of B."""
    sides = [format_ranks(ranks, most=2) for ranks in (tensor["ranks_a"], tensor["ranks_b"]) if ranks]
    return ":".join(dict.fromkeys(sides))


def worst_element(tensor: TensorComparison, across_ranks: bool) -> str | None:
    worst = tensor["worst"]
    if not worst or tensor["status"] == "identical":
        return None
    a = f"on {name_ranks(tensor['ranks_a'])}" if across_ranks else "in A"
    b = f"on {name_ranks(tensor['ranks_b'])}" if across_ranks else "in B"
    form = ".7g" if figure(worst["a"], ".7g") != figure(worst["b"], ".7g") else ".17g"
    owner = f" (from rank {worst['rank']})" if "rank" in worst else ""
    return f"{worst['index']}{owner}: {figure(worst['a'], form)} {a}, {figure(worst['b'], form)} {b}"


def headline(document: DiffReport) -> str:
    counts = document["counts"]
    if first := document["first_divergence"]:
        return f"First divergence: {label(first)}"
    if not document["compared"]:
        return "Nothing was compared." if not counts["unchecked"] else "Cannot tell: no comparison could be decided."
    agree = f"{plural(document['compared'], 'comparison')} passed"
    if document["status"] == "different":
        missing = plural(counts["only_in_a"] + counts["only_in_b"], "tensor is", "tensors are")
        return f"{agree}, but {missing} in one run only."
    if document["status"] == "unknown":
        return f"Cannot tell: {agree}, but not everything could be compared."
    return f"The {'replicas' if document['across_ranks'] else 'runs'} agree: {agree}."


def where(tensor: documents.FirstDivergence | documents.FirstNonFinite) -> str:
    in_b = f" ({tensor.get('step_b')} in B)" if tensor.get("step_b") not in (None, tensor["step"]) else ""
    module = f", module {tensor['module']:.200}" if tensor["module"] else ""
    return f"step {tensor['step']}{in_b}, {name_ranks(tensor['ranks'])}{module}"


def explanation(document: DiffReport) -> list[str]:
    """The lines under the headline."""
    first = document["first_divergence"]
    if not first:
        return []
    lines = [where(first)]
    if first["max_abs"]:
        tolerance = f"tolerance {first['rtol']:g}" if first["rtol"] else "no tolerance"
        lines.append(f"error up to {figure(first['max_abs'])}, relative {figure(first['max_rel'])} ({tolerance})")
    if worst := worst_element(first, document["across_ranks"]):
        lines.append(f"worst element {worst}")
    if first["note"]:
        lines.append(first["note"])
    before = f"before it, {plural(first['agreed_before'], 'comparison')} passed"
    skipped = first["not_compared_before"]
    lines.append(f"{before} and {skipped} could not be made" if skipped else before)
    if inexact := first["first_inexact"]:
        lines.append(f"first difference within tolerance: {label(inexact)}, step {inexact['step']}")
    return lines


def totals(document: DiffReport) -> str:
    return ", ".join(f"{count} {STATUS_WORDS[status]}" for status, count in document["counts"].items() if count)


def describe_run(run: documents.RunOutline) -> str:
    if not run["records"]:
        return "no records"
    steps = f"{'steps' if len(run['steps']) > 1 else 'step'} {format_ranks(run['steps'], most=4)}"
    kind = ", statistics only" if run["statistics_only"] else ""
    return f"{plural(run['records'], 'record')}, {name_ranks(run['ranks'])}, {steps}{kind}"
