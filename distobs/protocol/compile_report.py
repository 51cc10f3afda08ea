"""What a rank has compiled, function by function: the document in `slots.COMPILE_REPORT`, behind /compile."""

from typing import TypedDict

from distobs.protocol.shapes import Count, Seconds


class SourceLine(TypedDict):
    file: str
    line: int
    text: str


class FailedGuard(TypedDict):
    condition: str
    where: SourceLine | None


class GraphBreak(TypedDict):
    reason: str
    explanation: str
    where: SourceLine | None


class CompileFailure(TypedDict):
    type: str
    message: str
    where: SourceLine | None


class PastCompilation(TypedDict):
    id: str
    kind: str
    step: int
    seconds: Seconds
    from_line: int | None  # of the code that resumes the function after a graph break
    guard: str | None
    failure: str | None


class CompileCosts(TypedDict):
    compilations: Count
    recompiles: Count
    failed: Count
    seconds: Seconds
    lost_seconds: Seconds


class CompiledFunction(CompileCosts):
    file: str
    line: int
    name: str
    gave_up: bool
    caches: dict[str, int]
    history: list[PastCompilation]
    guards: list[FailedGuard]
    graph_breaks: list[GraphBreak]
    failures: list[CompileFailure]
    bypasses: list[str]


class OpenCompilation(TypedDict):
    function: str | None
    since: Seconds  # epoch time
    phase: str


class CompileReport(CompileCosts):
    stages: dict[str, Seconds]
    functions: list[CompiledFunction]
    whole: bool  # no function is left out
    unreported: Count
    in_progress: list[OpenCompilation]
