"""The settings and their parser. Each comes from an argument or flag, else DISTOBS_<NAME>, else its default."""

from __future__ import annotations

import difflib
import ipaddress
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from distobs.source_list import OPTIONAL_SOURCES

PREFIX = "DISTOBS_"
KNOB_PREFIX = "DISTOBS_KNOB_"
DUMPER_PREFIX = "DISTOBS_DUMPER_"
DEFAULT_PORT = 26000
MAX_ATTEMPT = 1_000_000
# Kubernetes gives each Pod such variables for every Service of its namespace, and a Service may be named distobs-*.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*|\w+_PORT=(tcp|udp|sctp)://.*"
)

# The host and path of each service's webhooks. Their other addresses, such as Slack's `/triggers/`, take any JSON.
_WEBHOOK_SERVICES = {
    "slack": r"hooks\.slack(-gov)?\.com/services/.*",
    "discord": r"(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/.*",
    "teams": r"[^/]+\.(logic\.azure\.(com|us)|api\.powerplatform\.com)/.*",
    "pagerduty": r"events\.(eu\.)?pagerduty\.com/v2/enqueue/?",
}

# Each unit's spellings and its length in seconds, in the order in which they may be combined.
_UNITS = {
    "d|days?": 86400.0,
    "h|hrs?|hours?": 3600.0,
    "m|mins?|minutes?": 60.0,
    "s|secs?|seconds?": 1.0,
    "ms|msecs?|milliseconds?": 0.001,
}
_DURATION = "".join(rf"(?:([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(?:{spellings}) *)?" for spellings in _UNITS)
DURATION_EXAMPLES = "such as 90, 30s, 10m or 1h30m"


class SettingError(ValueError):
    """A setting has a name or a value that is not allowed."""


class ValueParser(NamedTuple):
    """One kind of value: a function that reads it or raises ValueError, and the words for what it allows."""

    read: Callable[[Any], Any]
    allowed: str

    def parse(self, setting: str, value: object, shown: str | None) -> Any:
        """Raises SettingError, which quotes `shown`. That is None for a secret."""
        try:
            return self.read(value)
        except (ValueError, OverflowError):
            instead = f", not {shown}" if shown else ""
            raise SettingError(f"{setting} must be {self.allowed}{instead}") from None


def seconds(text: str) -> float:
    """A duration such as `500ms`, `10min` or `1h30m`. A plain number is seconds. Raises ValueError."""
    found = re.fullmatch(_DURATION, text.strip().lower())
    if found is None or not found[0]:
        return float(text)
    return sum(float(count) * unit for count, unit in zip(found.groups(), _UNITS.values(), strict=True) if count)


def number(kind: Callable[[str], float], low: float, high: float = 1e9) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:  # false of NaN too
            raise ValueError(text)
        return value

    return parse


def matching(pattern: str, lower: bool = False) -> Callable[[str], str]:
    def parse(text: str) -> str:
        text = text.lower() if lower else text
        if not re.fullmatch(pattern, text):
            raise ValueError(text)
        return text

    return parse


def _switch(text: str) -> bool:
    return matching("1|true|yes|on|0|false|no|off", lower=True)(text) in ("1", "true", "yes", "on")


SWITCH = ValueParser(_switch, "true or false")


def _bind(text: str) -> str:
    return "127.0.0.1" if text == "localhost" else str(ipaddress.ip_address(text.strip("[]")))


def _folder(text: str) -> str:
    if "\0" in text:
        raise ValueError(text)
    return os.path.abspath(os.path.expanduser(text))


def _web_address(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", text):
        raise ValueError(text)
    parts.hostname.encode("idna")  # raises a ValueError for a name such as `a..b`, which would fail only in its use
    return text


def _public_url(text: str) -> str:
    """Paths are put after it, and everyone who reads the metrics sees it."""
    if not text.isprintable() or len(text) > 512 or re.search(r"[?#]", text) or "@" in urlsplit(text).netloc:
        raise ValueError(text)
    return _web_address(text).rstrip("/")


def agent_url(text: str, secure: bool = False, default_port: int = DEFAULT_PORT) -> str:
    """`host`, `host:port` or a URL, as a URL without a final slash."""
    if "://" not in text:
        host, slash, path = text.partition("/")
        port = "" if urlsplit(f"//{host}").port else f":{default_port}"
        text = f"{'https' if secure else 'http'}://{host}{port}{slash}{path}"
    return _web_address(text).rstrip("/")


def _sources(text: str) -> frozenset[str]:
    names = frozenset(re.split(r"[,\s]+", text.lower())) - {""}
    if not names <= {*OPTIONAL_SOURCES, "all"}:
        raise ValueError(text)
    return names


def _flops(text: str) -> float:
    """`989e12`, or with a prefix and perhaps the unit: `989T`, `989 TFLOPS`, `2.25 PFLOP/s`."""
    found = re.fullmatch(r"(.+?) *([kmgtp]?)(flops?(/s)?)?", text.lower())
    if found is None:
        raise ValueError(text)
    return float(found[1]) * 1000.0 ** ("", *"kmgtp").index(found[2])


def _setting(default: Any, parse: Callable[[str], Any], allowed: str, meaning: str, secret: bool = False) -> Any:
    return field(default=default, metadata={"parse": parse, "allowed": allowed, "meaning": meaning, "secret": secret})


def _duration(default: float | None, least: float, meaning: str) -> Any:
    allowed = f"a duration of {least:g} seconds or more, {DURATION_EXAMPLES}"
    return _setting(default, number(seconds, least), allowed, meaning)


@dataclass(frozen=True)
class Settings:
    port: int = _setting(
        DEFAULT_PORT, number(int, 0, 65535), "a port from 0 (any free one) to 65535",
        "The port of the pages and metrics on each node. If it is taken, distobs takes a free one and says so.",
    )  # fmt: skip
    bind: str | None = _setting(None, _bind, "an IP address", "The address to listen on. Unset: all, IPv4 and IPv6.")
    dir: str | None = _setting(
        None, _folder, "a folder",
        "Where each run's record and incident bundles are kept. "
        "Unset: `$XDG_STATE_HOME/distobs`, else `~/.local/state/distobs`.",
    )  # fmt: skip
    run_id: str | None = _setting(
        None, matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,128}"), "up to 128 printable characters",
        "The run's name, and its `run_id` label. Unset: the scheduler's job id, else a generated name.",
    )  # fmt: skip
    attempt: int | None = _setting(
        None, number(int, 0, MAX_ATTEMPT), f"a count from 0 to {MAX_ATTEMPT}",
        "How often the scheduler has restarted the job. Unset: Slurm's count, else 0.",
    )  # fmt: skip
    public_url: str | None = _setting(
        None, _public_url, "an http(s) URL of up to 512 characters, without a user, query or fragment",
        "The address of the pages as people reach it, for links. Unset: the aggregator's host and port.", secret=True,
    )  # fmt: skip
    token: str | None = _setting(
        None, matching(r"[\x21-\x7e]{1,256}"), "up to 256 ASCII characters without spaces",
        "The control token, needed to change a live job. Unset: the job generates one.", secret=True,
    )  # fmt: skip
    auth: str = _setting(
        "auto", matching("auto|token|none", lower=True), "auto, token or none", "Who may read pages and metrics."
    )
    tls_cert: str | None = _setting(
        None, _folder, "a file", "A PEM certificate, with its chain. With it, every port of distobs speaks only HTTPS."
    )
    tls_key: str | None = _setting(
        None, _folder, "a file", "The certificate's key, unencrypted. Unset: in the certificate's file."
    )
    tls_ca: str | None = _setting(
        None, _folder, "a file", "A private CA that signed the nodes' certificates. Unset: all share one certificate."
    )
    aggregator: str | None = _setting(
        None, agent_url, "host, host:port or an http(s) URL",
        "The address of `distobs serve`; needs the token. Unset: rank 0's agent, found through the job's store.",
    )  # fmt: skip
    linger: float = _duration(30.0, 0, "How long to wait for Prometheus's last scrape when the job ends.")
    hang_after: float = _duration(600.0, 0.1, "A wait without progress is critical after this long.")
    stall_after: float | None = _duration(
        None, 0.1, "A wait without progress is a warning after this long. Unset: follows the job's pace."
    )
    straggler_share: float = _setting(
        0.2, number(float, 0.01, 1), "a number from 0.01 to 1",
        "The share of a step that must be lost for a straggler, or a job that has slowed, to be reported.",
    )  # fmt: skip
    growth_after: float = _duration(24.0, 5, "How long memory must grow steadily to be reported.")
    abort_after: float | None = _duration(
        None, 0, "`distobs run` ends a job that has been critical this long. Unset: never."
    )
    webhook: str | None = _setting(
        None, _web_address, "an http(s) URL", "Receives a POST when a finding appears or clears.", secret=True
    )
    webhook_format: str = _setting(
        "auto", matching("auto|json|slack|discord|teams|pagerduty", lower=True),
        "auto, json, slack, discord, teams or pagerduty", "What the webhook is sent. With `auto`, its URL decides.",
    )  # fmt: skip
    webhook_key: str | None = _setting(
        None, matching("[A-Za-z0-9]{32}"), "32 letters and digits", "PagerDuty's integration key.", secret=True
    )
    webhook_proxy: str | None = _setting(
        None, _web_address, "an http(s) URL", "A proxy for the webhook, and for nothing else.", secret=True
    )
    termination_log: str | None = _setting(
        None, _folder, "a file",
        "The job's final summary is also written here, in 4,096 bytes at most. In a Pod: `/dev/termination-log`.",
    )  # fmt: skip
    log: str | None = _setting(
        None, _folder, "a file", "Where the agent writes its own log, with tracebacks. Agents may share one file."
    )
    peak_flops: float | None = _setting(
        None, number(_flops, 1e6, 1e21), "a million FLOP/s or more, such as 989e12 or 989 TFLOPS",
        "One device's peak FLOP/s, for [MFU](figures.md#mfu). Unset: by the GPU's name.",
    )  # fmt: skip
    cuda_core_dir: str | None = _setting(
        None, _folder, "a folder", "Turns [CUDA core dumps](dumper.md#cuda-core-dumps) on, and keeps them here."
    )
    keep_incidents: int = _setting(20, number(int, 1, 999), "a count from 1 to 999", "Incident bundles kept per run.")
    keep_dumps: int = _setting(
        100, number(int, 1), "a count, 1 or more", "Periodic dumps of `distobs.debug` kept, of each kind."
    )
    registry: bool = _setting(False, *SWITCH, "Also export what the script keeps in `prometheus_client`'s registry.")
    extra_metrics: bool = _setting(
        True, *SWITCH, "Export the [metrics that no dashboard or alert reads](metrics.md#how-many-series)."
    )
    knobs: str | None = _setting(None, _folder, "a file", "A TOML file with the values of knobs.")
    disable: frozenset[str] = _setting(
        frozenset(), _sources, f"all, or any of {', '.join(OPTIONAL_SOURCES)}",
        "Sources of data to turn off. With `all` the job runs as if distobs were not there.",
    )  # fmt: skip

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def state_dir(self) -> str:
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return self.dir or os.path.join(home, "distobs")


@dataclass(frozen=True)
class DumperConfig:
    """The tensor dumper's settings, with the defaults of SGLang's newer version. `dumper.settings` reads them."""

    enable: bool = False
    filter: str | None = None
    dir: str = "/tmp/dumper"
    enable_output_file: bool = True
    enable_output_console: bool = True
    enable_value: bool = True
    enable_grad: bool = False
    enable_model_value: bool = False
    enable_model_grad: bool = False
    exp_name: str | None = None
    partial_name: str | None = None
    cleanup_previous: bool = False
    collective_timeout: int = 60
    server_port: str = "-1"
    enable_http_server: bool = True
    non_intrusive_mode: str = "core"
    include_parallel_rank_in_filename: bool = False
    # Not SGLang's.
    stats_only: bool = False
    sync: bool = False
    every_n_steps: int = 1
    max_memory: int = 1 << 30
    max_disk: int = 64 << 30
    # Known only so that they can be refused by name, and left at their defaults.
    source_patcher_config: str | None = None
    grafter_enable: bool = False
    grafter_role: str = ""
    grafter_b2t_filter: str | None = None
    grafter_t2b_filter: str | None = None
    grafter_transform_path: str | None = None
    grafter_master_address: str = ""
    grafter_master_port: int = -1
    grafter_baseline_world_size: int = -1
    grafter_target_world_size: int = -1
    grafter_backend: str = "nccl"
    grafter_group_name: str = "graft"
    grafter_timeout: int = 300
    # New fields go here, since a program may pass the ones above by position.
    cuda_graph_enable: bool = False
    cuda_graph_budget_mb: int = 4096


FIELDS = {setting.name: setting for setting in fields(Settings)}
DUMPER_FIELDS = {setting.name: setting for setting in fields(DumperConfig)}
_PATHS = [name for name, setting in FIELDS.items() if setting.metadata["parse"] is _folder]


def variable(name: str) -> str:
    return PREFIX + name.upper()


def texts_of(environ: Mapping[str, str], prefix: str, names: Iterable[str]) -> dict[str, str]:
    """The settings that have a variable with this prefix, and its text. An empty variable counts as unset."""
    texts = {name: environ.get(prefix + name.upper(), "").strip() for name in names}
    return {name: text for name, text in texts.items() if text}


def as_variables(arguments: Mapping[str, object]) -> dict[str, str]:
    """Arguments as the variables that carry them to other processes. None means not given."""
    variables = {}
    for name, value in arguments.items():
        if name not in FIELDS:
            advice = f"did you mean {nearest(name.lower(), FIELDS)!r}? The settings are {', '.join(FIELDS)}"
            raise SettingError(f"unknown setting {name!r}; {advice}")
        if isinstance(value, list | tuple | set | frozenset):
            value = ",".join(map(str, value))
        elif hasattr(value, "total_seconds"):  # a timedelta, as torch's own timeouts are
            value = value.total_seconds()
        if value is not None:
            text = str(value).strip()
            parsed = _parse(name, text) if text else ""
            # A relative path would mean something else in a process with another working directory.
            variables[variable(name)] = parsed if name in _PATHS else text
    return variables


def absolute_paths(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that name files or folders, for a process with another working directory."""
    return as_variables({name: environ.get(variable(name)) for name in _PATHS})


def _parse(name: str, text: str) -> Any:
    about = FIELDS[name].metadata
    shown = None if about["secret"] else repr(text[:80])
    return ValueParser(about["parse"], about["allowed"]).parse(f"{variable(name)} ({name})", text, shown)


def _own_variables(environ: Mapping[str, str]) -> dict[str, str]:
    ours = {name: text for name, text in environ.items() if name.upper().startswith(PREFIX)}
    return {name: text for name, text in ours.items() if not _SERVICE_LINK.fullmatch(f"{name}={text}")}


def load(environ: Mapping[str, str]) -> Settings:
    """Reads the settings. Raises SettingError."""
    texts = texts_of(_own_variables(environ), PREFIX, FIELDS)
    settings = Settings(**{name: _parse(name, text) for name, text in texts.items()})
    if settings.aggregator and not settings.token:
        raise SettingError("DISTOBS_AGGREGATOR needs DISTOBS_TOKEN: set it to the token of `distobs serve`")
    if settings.tls_key and not settings.tls_cert:
        raise SettingError("DISTOBS_TLS_KEY needs DISTOBS_TLS_CERT")
    # Not where the URL alone says so: jobs started with such a URL before there was a key, and must go on starting.
    if settings.webhook and settings.webhook_format == "pagerduty" and not settings.webhook_key:
        raise SettingError("a webhook to PagerDuty needs DISTOBS_WEBHOOK_KEY: set it to the service's integration key")
    if settings.aggregator and (settings.tls_cert or settings.tls_ca):
        return replace(settings, aggregator=agent_url(texts["aggregator"], secure=True))
    return settings


def webhook_format(settings: Settings) -> str:
    if settings.webhook_format != "auto":
        return settings.webhook_format
    url = urlsplit(settings.webhook or "")
    address = f"{url.hostname}{url.path}"
    return next((name for name, pattern in _WEBHOOK_SERVICES.items() if re.fullmatch(pattern, address)), "json")


def disables_all(arguments: Mapping[str, object], environ: Mapping[str, str]) -> bool:
    """Whether distobs is switched off. It looks at no other setting, so that none can stand in the way."""
    given = arguments.get("disable")
    text = environ.get(variable("disable"), "") if given is None else str(given)
    return "all" in re.findall(r"\w+", text.lower())


def misspellings(environ: Mapping[str, str]) -> list[str]:
    """One warning for each DISTOBS_ variable that is no setting."""
    known = [variable(name) for name in FIELDS] + [DUMPER_PREFIX + name.upper() for name in DUMPER_FIELDS]
    ours = (name for name in _own_variables(environ) if not name.startswith(KNOB_PREFIX))
    unknown = sorted(name for name in ours if name not in known)
    return [f"{name} is not a setting and is ignored; did you mean {nearest(name.upper(), known)}?" for name in unknown]


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
