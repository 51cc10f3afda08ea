"""What the aggregator's `Coordinator` and a rank's `Control` say to each other, as JSON that the agent passes on.

A `ControlAction` runs on every rank at the end of one step. A `ControlQuestion` is answered at once, by the module that
carries out the action of its name.
"""

from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar

from distobs.protocol.shapes import Bounds, Count

HANDLER = "distobs_control"  # the routes that call handlers by name must refuse this one
REFUSED = 422  # the status of a reply whose body says why the rank refuses

Payload = TypeVar("Payload")
Asked = TypeVar("Asked")
Answered = TypeVar("Answered")


class ControlAction(Generic[Payload]):
    """An action's name, and the type of its payload."""

    def __init__(self, name: str) -> None:
        self.name = name


class ControlQuestion(Generic[Asked, Answered]):
    """The action that answers a question, and the types of the question and its answer."""

    def __init__(self, action: ControlAction[Any], answer: Any) -> None:
        self.action = action
        self.answer: type[Answered] = answer


class Announcement(TypedDict):
    id: str
    name: str  # the action's
    payload: Any
    step: int  # it runs at this step's end


Decision = Literal["commit", "drop", "now"]


class ControlMessage(TypedDict, total=False):
    verdicts: list[tuple[str, Decision]]  # by the ids of announcements
    nonce: str
    announce: Announcement
    ask: str  # an action's name
    question: Any


class ControlReply(TypedDict):
    """Where a rank is, in reply to any message."""

    steps: Count
    pace: Annotated[float, Bounds(0, 1e12)] | None  # its mean step, in seconds
    mode: str | None  # how it counts steps; None if it does not
    last_due: Count  # the latest step for which it holds a committed change
    answer: Any


class KnobChange(TypedDict):
    name: str
    text: str | None  # None unsets it


class DumperChange(TypedDict):
    method: str  # configure or reset
    fields: dict[str, Any]  # the dumper's settings, as the user sent them


class DumperActivity(TypedDict):
    quiet: float  # seconds since the last step
    mid_step: bool
    deferred: int  # changes that wait for the dumper's own step


class CaptureRequest(TypedDict):
    modules: list[str]
    steps: int
    grads: bool
    stats_only: bool
    at: int | None
    name: str
    cancel: bool


class PatternMatches(TypedDict):
    """The modules that one of a capture's patterns matches."""

    plain: int
    compiled: int
    hints: list[str]


KNOB = ControlAction[KnobChange]("knob")
DUMPER = ControlAction[DumperChange]("dumper")
CAPTURE = ControlAction[CaptureRequest]("capture")

DUMPER_STATE = ControlQuestion[Literal["state"], dict[str, Any]](DUMPER, dict[str, Any])
# A change is first refused if it would be refused later; `settle` first makes the deferred changes.
DUMPER_ACTIVITY = ControlQuestion[DumperChange | Literal["activity", "settle"], DumperActivity](DUMPER, DumperActivity)
# For each pattern, or None if no model has been called.
CAPTURE_MATCHES = ControlQuestion[list[str], list[PatternMatches] | None](CAPTURE, list[PatternMatches] | None)
