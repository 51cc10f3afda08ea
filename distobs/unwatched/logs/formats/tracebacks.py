"""Python's tracebacks, put together again from the lines of many processes."""

from __future__ import annotations

import builtins
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from distobs.model.snapshot import Error, Frame
from distobs.unwatched.logs.clues import MAX_TEXT, Blame, ClueStore, Moment, Printed, Raised, Speaker
from distobs.unwatched.logs.formats.errors import CUT_OFF, blame_of, real_error, telling_frames
from distobs.unwatched.logs.formats.patterns import LogLine

HEADER = "Traceback (most recent call last)"
MAX_OPEN = 1024  # processes that are in the middle of one
MAX_CHAIN = 6
MAX_SOURCE = 300  # characters of a path or a line of code
MAX_STRAY_LINES = 100  # of the same process, within one traceback or between two of a chain
_MAX_FRAMES = 32  # then all but the telling ones go
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:, in (\S{1,200})|$)', re.ASCII)
_RICH_FRAME = re.compile(r"│ (\S{1,1000}):(\d{1,9}) in (\S{1,200})", re.ASCII)
_EXCEPTION = re.compile(r"((?:[\w<>]{1,80}\.){0,12})([A-Za-z_]\w{0,80}(?:\(\w{1,80}\))?)(?::(?: (.*))?)?", re.ASCII)
_EXCEPTION_NAME = re.compile(r"\w(?:Error|Exception|Interrupt|Exit|Iteration)\b|^Exception$")
_TANGLED = re.compile(r"(?:\w{1,40}\.){0,12}([A-Z]\w{0,40}?Error)(?:: )?(?:(?:\w{1,40}\.){0,12}\1(?:: )?)+", re.ASCII)
_CAMEL_CASE = re.compile(r"[A-Z]\w*[a-z]\w*[A-Z]")
_LINKS = ("During handling of the above exception", "The above exception was the direct cause")
_DIGITS = re.compile(r"\d")
_ASIDE = re.compile(r"Exception ignored|Exception in thread|--- Logging error|Error in atexit|exception was never retr")
_WARNING_MARGIN = re.compile(r"\b[WIV]\d{4} \d\d:|\b(?:WARN|INFO|DEBUG)")
_EXCUSE = re.compile(
    r"\bwarn(?:ing)?\b(?!\()|retry|skip|ignor|caught|fall(?:ing)? ?back|continu|recover|non-?fatal", re.I
)
_FIRST_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap", "")
_LAUNCHER = re.compile(r"torch/distributed/(?:run|launch|launcher/api)\.py$")
_WORKER = re.compile(r"Caught \w+ in (.{1,80}?)\.?$")
_FAILED_RANK = re.compile(r"\(RANK (\d{1,6})\)", re.ASCII)
_NCCL_DETAIL = re.compile(r"nccl[A-Z]\w+: |Last error:")
# Lines by which a parent says whose traceback follows.
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error", re.ASCII)
_RAY_RANK = re.compile(r"\[Rank (\d{1,6})(?: Error Snippet)?\]:?$", re.ASCII)
_RAY_TASK = re.compile(r"ray::\S{1,200} \(pid=(\d{1,9}), ip=([\w.:-]{1,64})", re.ASCII)


@dataclass
class _Chain:
    """One process's traceback so far, with those that it is chained to."""

    about: Speaker
    at: Moment
    printed: Printed | None  # None until its frames tell
    has_header: bool
    is_excused: bool = False
    margin: str = ""  # what a logger puts before each line, with zeros for its digits
    errors: list[Error] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)  # one for each error
    frames: list[Frame] = field(default_factory=list)  # outermost first
    op: str = ""
    is_in_frames: bool = True
    expects_source: bool = False
    is_linked: bool = False
    begins_at_top: bool = False
    wrapper: Error | None = None  # says that the traceback which follows is a worker's
    origin: str = ""
    of_launcher: bool = False
    stray_lines: int = 0
    times: int = 1


class TracebackReader:
    """Holds each process's latest traceback until it is known that nothing more is chained to it."""

    def __init__(self, store: ClueStore) -> None:
        self._store = store
        self._chains: dict[Speaker, _Chain] = {}
        self._announced: dict[Speaker, Speaker] = {}

    def announce(self, writer: Speaker, about: Speaker) -> None:
        """The next traceback that the writer prints is one that has ended another process."""
        writer = _writer(writer)
        self._close(writer)
        if len(self._announced) < MAX_OPEN:
            self._announced[writer] = about

    def read(self, line: LogLine, previous: str) -> bool:
        if HEADER in line.text:
            self._read_header(line, previous)
            return True
        chain = self._chains.get(_writer(line.speaker))
        text = line.text
        if chain and chain.margin and _DIGITS.sub("0", text[: len(chain.margin)]) == chain.margin:
            text = text[len(chain.margin) :]
        bare = text.lstrip(" \t|+")
        if frame := ('File "' in bare and _FRAME.search(bare)) or (bare[:1] == "│" and _RICH_FRAME.match(bare)):
            if not chain or not chain.is_in_frames:
                chain = self._open(line, has_header=False)
            _add_frame(chain, frame)
        elif chain and chain.is_in_frames:
            return self._read_in_frames(chain, line, bare, is_indented=text.startswith(("  ", "\t")))
        elif not self._read_announcement(line, bare) and not (chain and _read_after_error(chain, bare)):
            return self._read_lone_error(line, bare)
        return True

    def finish(self) -> None:
        for writer in list(self._chains):
            self._close(writer)

    def _read_header(self, line: LogLine, previous: str) -> None:
        lead, _, rest = line.text.partition(HEADER)
        chain = self._chains.get(_writer(line.speaker))
        failed_rank = _FAILED_RANK.search(rest)
        is_inner = lead.endswith("Original ") or failed_rank is not None
        if chain and not chain.is_in_frames and (chain.is_linked or is_inner):
            if is_inner and not chain.wrapper:
                chain.wrapper = chain.errors.pop()
                chain.ops.pop()
                worker = _WORKER.search(chain.wrapper.message)
                chain.origin = chain.origin or (worker[1] if worker else "")
            chain.is_in_frames = True
            chain.is_linked = False
            chain.stray_lines = 0
        elif chain and chain.is_in_frames and chain.has_header and not chain.errors and line.speaker.rank is None:
            chain.times += 1  # several ranks with no prefix print at once
        else:
            chain = self._open(line, has_header=True)
            chain.margin = _DIGITS.sub("0", lead[:MAX_SOURCE]) if lead.strip() else ""
            chain.is_excused = bool(_EXCUSE.search(previous) or _EXCUSE.search(lead))
            if _ASIDE.search(previous) or _WARNING_MARGIN.search(lead):
                chain.printed = Printed.ASIDE
            elif lead == " " and line.speaker.rank is not None:  # as torch's excepthook prints it
                chain.printed = Printed.FATAL
        if failed_rank:  # a distributed checkpoint raises one rank's error on all
            chain.about = Speaker(line.speaker.source, rank=int(failed_rank[1]))

    def _open(self, line: LogLine, has_header: bool) -> _Chain:
        self._close(_writer(line.speaker))
        if len(self._chains) >= MAX_OPEN:
            self._close(next(iter(self._chains)))
        about = self._announced.pop(_writer(line.speaker), None)
        is_hooked = not has_header and line.speaker.rank is not None and line.text.startswith(" ")
        printed = Printed.FATAL if about or is_hooked else None
        chain = _Chain(about or line.speaker, line.at, printed, has_header)
        self._chains[_writer(line.speaker)] = chain
        return chain

    def _read_in_frames(self, chain: _Chain, line: LogLine, bare: str, is_indented: bool) -> bool:
        found = _EXCEPTION.fullmatch(_untangled(bare))
        if found and _is_exception(found, is_likely=not chain.stray_lines and bool(chain.frames) and not is_indented):
            _end_frames(chain, found[2], found[3] or "")
            chain.at = line.at._replace(line=chain.at.line)
            self._read_announcement(line, bare)
        elif not is_indented:
            chain.stray_lines += 1
            if chain.stray_lines > (MAX_STRAY_LINES if chain.has_header else 3):
                self._close(_writer(line.speaker))
            return False
        elif chain.expects_source:
            chain.frames[-1] = replace(chain.frames[-1], text=_once(bare)[:MAX_SOURCE])
            chain.expects_source = False
        return True

    def _read_announcement(self, line: LogLine, bare: str) -> bool:
        node = line.speaker.node
        if spawned := bare.startswith("-- Process") and _SPAWNED.match(bare):
            self.announce(line.speaker, node._replace(local_rank=int(spawned[1])))
        elif worker := bare.startswith("[Rank ") and _RAY_RANK.match(bare):
            self.announce(line.speaker, Speaker(node.source, rank=int(worker[1])))
        elif task := "RayTaskError" in bare and _RAY_TASK.search(bare):
            self.announce(line.speaker, Speaker(node.source, task[2], pid=int(task[1])))
        else:
            return False
        return True

    def _read_lone_error(self, line: LogLine, bare: str) -> bool:
        """The last line of a traceback whose others are lost."""
        found = "Error: " in bare and _EXCEPTION.fullmatch(bare)
        # A metric may be called MeanSquaredError.
        if not found or not (
            found[1] or hasattr(builtins, found[2]) or found[2].startswith(("OutOf", "Dist", "Accel"))
        ):
            return False
        if not _EXCEPTION_NAME.search(found[2]):
            return False
        chain = self._open(line, has_header=False)
        chain.printed = Printed.BARE
        _end_frames(chain, found[2], found[3] or "")
        return True

    def _close(self, writer: Speaker) -> None:
        chain = self._chains.pop(writer, None)
        if chain is None:
            return
        if chain.is_in_frames and chain.wrapper:
            _end_frames(chain, chain.wrapper.type, chain.wrapper.message)
        elif chain.is_in_frames and chain.has_header and not chain.errors:
            _end_frames(chain, CUT_OFF, "")
        if chain.errors:
            self._store.add(_as_clue(chain))


def _writer(speaker: Speaker) -> Speaker:
    """A rank's own prefix is enough, and a progress bar's redrawing takes the others off a line."""
    return speaker if speaker.rank is None else Speaker(speaker.source, rank=speaker.rank)


def _untangled(text: str) -> str:
    """Python writes an exception's name, its colon and its message apart, so those of two ranks run together."""
    tangled = _TANGLED.match(text)
    if tangled is None:
        return text
    return f"{tangled[1]}: {_once(text[tangled.end() :].replace(tangled[1], '').strip(': '))}"


def _once(text: str) -> str:
    """`ab` of `ababab`."""
    return text[: (text + text).find(text, 1)] if text else ""


def _is_exception(found: re.Match[str], is_likely: bool) -> bool:
    """Another process's `INFO: ...` or `Epoch: 3` may stand where the exception's line is due."""
    if _EXCEPTION_NAME.search(found[2]):
        return True
    is_qualified = bool(found[1]) and (found[2][0].isupper() or found[2] in ("error", "timeout", "gaierror"))
    return is_likely and (is_qualified or bool(_CAMEL_CASE.match(found[2])))


def _add_frame(chain: _Chain, found: re.Match[str]) -> None:
    frame = Frame(found[1].replace("\\", "/")[-MAX_SOURCE:], int(found[2]), found[3] or "<module>")
    if not chain.frames and not chain.wrapper:
        chain.begins_at_top = frame.function in _FIRST_FUNCTIONS
    if chain.expects_source and chain.frames[-1] == frame:  # of another rank, which prints at the same moment
        return
    if len(chain.frames) >= _MAX_FRAMES:
        chain.frames = list(telling_frames(chain.frames[::-1]))[::-1]
    chain.frames.append(frame)
    chain.expects_source = True
    chain.stray_lines = 0
    chain.of_launcher = chain.of_launcher or bool(_LAUNCHER.search(frame.file))
    chain.op = chain.op or op_at(frame)


def op_at(frame: Frame) -> str:
    """What a rank waits in, if this is the outermost frame that tells."""
    if frame.file.endswith("distributed_c10d.py"):
        return frame.function
    return "backward" if frame.function == "_engine_run_backward" else ""


def _end_frames(chain: _Chain, name: str, message: str) -> None:
    frames = chain.frames[::-1]
    if chain.wrapper:
        frames += chain.wrapper.frames
    if len(chain.errors) == MAX_CHAIN:
        chain.errors.pop()
        chain.ops.pop()
    chain.errors.append(Error(name, message[:MAX_TEXT], telling_frames(frames)))
    chain.ops.append(chain.op)
    chain.frames = []
    chain.op = ""
    chain.wrapper = None
    chain.is_in_frames = False
    chain.expects_source = False
    chain.stray_lines = 0


def _read_after_error(chain: _Chain, bare: str) -> bool:
    """Takes a link to the next traceback, or more of the message where that is known to go on."""
    if bare.startswith(_LINKS) and chain.stray_lines <= MAX_STRAY_LINES:
        chain.is_linked = True
        return True
    error = chain.errors[-1]
    if is_more_of(error.message, bare) and chain.stray_lines <= 3:
        chain.errors[-1] = replace(error, message=with_more(error.message, bare))
        return True
    chain.stray_lines += 1
    return False


def is_more_of(message: str, text: str) -> bool:
    is_unfinished = message.endswith((" raised:", "\nLast error:"))
    return is_unfinished or ("NCCL" in message and bool(_NCCL_DETAIL.match(text)))


def with_more(message: str, text: str) -> str:
    return (message + (" " if message.endswith(" raised:") else "\n") + text)[:MAX_TEXT]


def _as_clue(chain: _Chain) -> Raised:
    error = real_error(chain.errors)
    place = chain.errors.index(error)
    last = chain.errors[-1]
    blame = blame_of(error)
    if chain.of_launcher and blame_of(last) in (Blame.ECHO, Blame.INTERRUPTED):
        blame = blame_of(last)
    causes = tuple(f"{each.type}: {each.message}" for each in chain.errors[:place])
    return Raised(
        chain.about,
        chain.at,
        replace(error, causes=causes, raised_in=chain.origin, frames=() if chain.of_launcher else error.frames),
        blame,
        chain.printed or (Printed.FROM_THE_TOP if chain.begins_at_top else Printed.LOGGED),
        led_to=None if last is error else last,
        op=chain.ops[place],
        is_excused=chain.is_excused,
        of_launcher=chain.of_launcher,
        times=chain.times,
        begins_at_top=chain.begins_at_top,
    )
