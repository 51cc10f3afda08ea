"""A run's report, for a terminal. Prose is wrapped; paths and source lines stay whole, to be searched and pasted."""

from __future__ import annotations

from rich.text import Text

from distobs.cli import terminal
from distobs.model.runs.record import PastFinding
from distobs.model.runs.report import Bottleneck, Report
from distobs.model.text import first_few, plural, sentence
from distobs.runs import wording

BAR_WIDTH = 30


def lines(report: Report, findings: list[PastFinding], source: str, compared: list[str]) -> list[Text]:
    """`compared` are the lines of a comparison, if there is one."""
    *facts, began = wording.facts(report)
    facts += [plural(len(findings), "finding")] if findings else []
    heading = [_whole(f"Run {report.run_id}, {began}, {source}"), *terminal.wrapped(", ".join(facts))]
    lead = [
        *terminal.wrapped(wording.goodput(report), "bold", hang=0),
        *terminal.wrapped(wording.verdict(report), "bold", hang=0),
    ]
    sections = [
        heading,
        lead,
        _split(report),
        _figures(report),
        *(_bottleneck(number, each, report) for number, each in enumerate(report.bottlenecks, 1)),
        *map(_finding, findings),
        [line for note in report.notes for line in terminal.wrapped(note, hang=0)],
        [_whole(text, "" if number else "bold") for number, text in enumerate(compared)],
    ]
    return [line for section in sections if section for line in (Text(), *section)][1:]


def _whole(text: str, style: str = "") -> Text:
    return Text(terminal.one_line(text).rstrip(), style)


def _split(report: Report) -> list[Text]:
    def row(indent: int, share: wording.Share) -> str:
        return f"{' ' * indent + share.label:27} {wording.span(share.seconds):>12} {wording.percent(share.share):>5}  "

    rows = []
    for category in wording.shares(report):
        bar = Text("#" * round(BAR_WIDTH * category.share), "green" if category.name == "training" else "yellow")
        rows.append(Text.assemble(row(2, category), bar) if bar else _whole(row(2, category)))
        rows += [_whole(row(4, part), "dim") for part in category.parts]
    return rows


def _figures(report: Report) -> list[Text]:
    figures = {"Work": ", ".join(wording.work(report)), "Pace": ", ".join(wording.pace(report))}
    if report.mfu is not None:
        figures["MFU"] = f"{wording.mfu(report.mfu)}, an estimate. {report.mfu_method or ''}"
    return [line for name, text in figures.items() if text for line in terminal.wrapped(f"{name:6}{text}", hang=6)]


def _bottleneck(number: int, bottleneck: Bottleneck, report: Report) -> list[Text]:
    shown = terminal.wrapped(f"{number}. {bottleneck.summary}", "bold", hang=3)
    for line in bottleneck.where:
        worker = " (in a DataLoader worker)" if line.worker else ""
        place = f"{line.file}:{line.line} {wording.line_place(line)}".rstrip()
        shown.append(_whole(f"   {wording.percent(line.share):>4}  {place}{worker}"))
        if line.text:
            shown.append(_whole(f"           {line.text}", "dim"))
    shown += terminal.wrapped(f"Try:  {bottleneck.advice}", indent=3, hang=6)
    return shown + terminal.wrapped(f"Gain: {wording.gain(bottleneck, report)}", indent=3, hang=6)


def _finding(past: PastFinding) -> list[Text]:
    finding = past.finding
    hosts = f", on {first_few(finding.hosts, 8)}" if finding.hosts else ""
    return [
        *terminal.wrapped(*terminal.headline(finding)),
        *terminal.wrapped(f"{sentence(wording.occurrence(past))}{hosts}.", indent=2, hang=0),
        *terminal.wrapped(finding.advice, indent=2, hang=0),
        *(_whole(f"    rank {place.rank}  {place.file}:{place.line}  {place.text}") for place in finding.where),
    ]
