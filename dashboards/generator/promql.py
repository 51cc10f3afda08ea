"""Queries, built from the metric catalogue.

Every series is first reduced to the labels that distobs gave it. So it does not matter which target it came from,
and one that was scraped twice counts once. Of a run that has had several targets, one after another, the last one
gives the last figures.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distobs.dumper import metrics as dumper_metrics
from distobs.model.catalogue import CATALOGUE, PREFIX, STATUSES, Metric
from distobs.probe.sources.loading import source_metrics

TOP = 10
RUN = "namespace, run_id"  # what tells runs apart. Outside Kubernetes there is no namespace, and it does no harm
RUN_LEGEND = "{{run_id}} {{namespace}}"
LIVE_STATES = ("starting", "running")
ENDED_STATES = ("finished", "cancelled", "failed")
STATES = (*LIVE_STATES, *ENDED_STATES, "no report")
_SCOPE_LABELS = {"rank": ("rank",), "node": ("agent",), "job": ()}
_DECLARED = (*CATALOGUE.values(), *source_metrics(), *(each.declared for each in dumper_metrics.ALL))
_METRICS = {metric.name: metric for metric in _DECLARED}


def _last_value(selector: str) -> str:
    return f"last_over_time({selector}[$__range] @ end())"


def _last_seen(selector: str) -> str:
    """The time of each series' last sample. It is 0 for one that came and went between two points of a graph."""
    sampled = f"max_over_time(timestamp({selector})[$__range:$__interval] @ end())"
    return f"(timestamp({selector}) or {sampled} or 0 * {_last_value(selector)})"


@dataclass(frozen=True)
class Series:
    selector: str
    labels: str
    from_last_target: str  # follows an expression, and keeps what the last target of its run or rank has reported

    def _reduced(self, expression: str) -> str:
        return f"max by ({self.labels}) ({expression})"

    @property
    def now(self) -> str:
        return self._reduced(self.selector)

    @property
    def rate(self) -> str:
        return self._reduced(f"rate({self.selector}[$__rate_interval])")

    def over_range(self, function: str) -> str:
        """One value for the dashboard's whole time range, the same at every point of a graph."""
        return self._reduced(f"{function}({self.selector}[$__range] @ end())")

    @property
    def last(self) -> str:
        """Also of a run that has ended."""
        return f"({self.now} or {self.final})"

    @property
    def final(self) -> str:
        return self._reduced(f"{_last_value(self.selector)} {self.from_last_target}")

    def newest(self, owner: str) -> str:
        """Of an info metric, whose labels change when a Pod is replaced: the one series that `owner` had last."""
        candidates = f"{_last_seen(self.selector)} {self.from_last_target}"
        return f"group by ({self.labels}) (topk by ({owner}) (1, {candidates}))"

    @property
    def top(self) -> str:
        return top(self.now, self.over_range("max_over_time"))

    @property
    def top_rate(self) -> str:
        return top(self.rate, self.over_range("increase"))


@dataclass(frozen=True)
class Selection:
    """Makes the series of the chosen runs and ranks."""

    runs: str
    ranks: str = ""
    run_labels: str = "run_id"

    def __call__(self, name: str, *matchers: str, part: str = "") -> Series:
        """`part` is a histogram's `bucket`, `count` or `sum`."""
        metric = _METRICS[PREFIX + name]
        labels = [self.run_labels, *_SCOPE_LABELS[metric.scope], *metric.labels, *(["le"] if part == "bucket" else [])]
        full_name = f"{metric.name}_{part}" if part else metric.name
        selector = self._selector(full_name, self.ranks if "rank" in labels else "", *matchers)
        return Series(selector, ", ".join(labels), self._from_last_target(metric))

    def _selector(self, name: str, *matchers: str) -> str:
        chosen = ['job=~"$job"', self.runs, *matchers]
        return f"{name}{{{', '.join(filter(None, chosen))}}}"

    def _from_last_target(self, metric: Metric) -> str:
        if metric.scope == "rank":
            info = CATALOGUE["rank_info"]  # not `rank_up`, which the aggregator also reports for a lost node
            seen = _last_seen(self._selector(info.name, self.ranks))
            ignored = tuple(dict.fromkeys(metric.labels + info.labels))
            owner = f"{RUN}, rank"
        else:
            # The first is exact. The second is for jobs under a release that lacks that metric.
            reported = _last_value(self._selector(PREFIX + "job_report_timestamp_seconds"))
            seen = f"{reported} or {_last_seen(self._selector(PREFIX + 'world_size'))}"
            ignored = metric.labels
            owner = RUN
        return f"and ignoring ({', '.join(ignored)}) topk by ({owner}) (1, {seen})"


of_runs = Selection('namespace=~"$namespaces", run_id=~"$runs"', run_labels=RUN)
of_run = Selection('namespace="$namespace", run_id="$run"')
of_ranks = Selection(of_run.runs, 'rank=~"$rank"')


def top(shown: str, weight: str, label: str = "rank", count: int = TOP, pick: str = "topk") -> str:
    """A plain topk chooses anew at each point, and so draws any number of lines. This chooses once."""
    return f"{shown} and on ({label}) {pick}({count}, sum by ({label}) ({weight}))"


def total(expression: str, *labels: str) -> str:
    return f"sum by ({', '.join(labels)}) ({expression})" if labels else f"sum({expression})"


def worst(expression: str, *labels: str) -> str:
    return f"max by ({', '.join(labels)}) ({expression})" if labels else f"max({expression})"


def quantile(share: float, buckets: Series, *labels: str) -> str:
    return f"histogram_quantile({share}, {total(buckets.rate, 'le', *labels)})"


def _code(of: Selection, name: str, label: str, values: Sequence[str], among: Sequence[str], last: bool = False) -> str:
    """The place in `among` of the value whose series is 1."""
    terms = []
    for value in values:
        series = of(name, f'{label}="{value}"')
        terms.append(f"({_last_value(series.selector) if last else series.now} == 1) * {among.index(value)}")
    codes = " or ".join(terms)
    return worst(f"({codes}) {of(name).from_last_target}" if last else codes, RUN)


def _seen(of: Selection, code: int) -> str:
    return f"0 * {of('world_size').over_range('last_over_time')} + {code}"


def state(of: Selection) -> str:
    """A place in STATES. A run whose series stop before it has ended is not shown as running."""
    live = _code(of, "job_state", "state", LIVE_STATES + ENDED_STATES, STATES)
    ended = _code(of, "job_state", "state", ENDED_STATES, STATES, last=True)
    return f"{live} or {ended} or {_seen(of, STATES.index('no report'))}"


def live_status(of: Selection) -> str:
    return _code(of, "job_status", "status", STATUSES, STATUSES)


def status(of: Selection) -> str:
    """A place in STATUSES. The last verdict stands only if the run was seen to end."""
    ended = of("job_state", f'state=~"{"|".join(ENDED_STATES)}"').final
    final = f"({_code(of, 'job_status', 'status', STATUSES, STATUSES, last=True)} and on ({RUN}) {ended} == 1)"
    return f"{live_status(of)} or {final} or {_seen(of, STATUSES.index('unknown'))}"


def lost_seconds(of: Selection) -> str:
    """A run that reports, and has no such series, has lost nothing."""
    return f"{total(of('lost_seconds_total').last, RUN)} or {_seen(of, 0)}"


def standing(of: Selection, *matchers: str) -> str:
    """The findings that stand. A store that ignores OTLP's flag for an ended series has a 0 for one that cleared."""
    return f"({of('finding', *matchers).now} == 1)"


def findings(of: Selection) -> str:
    """1 for those that stand, 0 for those seen earlier in the time range."""
    # Over OTLP, what a replaced Pod has last sent stays for five minutes.
    healthy = of("job_status", 'status="healthy"').now
    earlier = of("finding").over_range("max_over_time")
    return f"({standing(of)} unless on ({of.run_labels}) {healthy} == 1) or 0 * {earlier}"


def pages_url(of: Selection) -> str:
    """Has the label `url`: what is typed into the variable `address`, else what the job has announced."""
    announced = of("job_info").newest(of.run_labels)
    typed = f'label_replace({announced}, "typed", "$address", "run_id", "(?P<run>.*)")'
    return worst(f'label_replace({typed}, "url", "$1", "typed", "(.+?)/*")', of.run_labels, "url")


def counted(series: Series) -> str:
    """Without the counters that are still at 0, of which a legend would have dozens."""
    return f"{series.now} > 0"
