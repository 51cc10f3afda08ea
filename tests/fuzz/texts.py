"""Targets that take text: dumper filters, rank ranges and dump names."""

import contextlib
import warnings

from distobs.config import SettingError
from distobs.dumper.filters import Filter
from distobs.model import dump_format, ranks


def _text(data):
    """As Python reads the environment and file names."""
    return data.decode(errors="surrogateescape")


def filter_seeds():
    return [
        b"layer_id < 3 and name.startswith('h')",
        b"search('hid+en', name) or not step % 2 == 0",
        b"name[1:3] in ('id', 'x') if layer_id is None else -layer_id * 2 >= 1.5",
        b"layer_id=[0-3]___.*(?P<a>x|y){2,3}$",
        b"search('x{1000000000}[a[b]', name)",
        b"(?a)(?s)[a-c&]{1000000000}",
        b"match('(?i)[a-z]{1,9}', name.split('_')[0].upper())",
    ]


def filters(data, folder):
    """It is refused or it works, also in a script that has turned warnings into errors."""
    for older in (False, True):
        with warnings.catch_warnings(), contextlib.suppress(SettingError):
            warnings.simplefilter("error")
            accepts = Filter(_text(data), older).accepts
            # The dumper reports a filter that does not suit a tensor's tags.
            with contextlib.suppress(TypeError, ValueError, LookupError, ArithmeticError):
                accepts({"name": "hidden", "layer_id": 2})


def range_seeds():
    return [b"0", b"0-3,7", b" 5 - 9 , 2,2-6", b"0-4095"]


def rank_ranges(data, folder):
    try:
        found = ranks.parse_ranks(_text(data), 4096)
    except ValueError as error:
        assert str(error).isprintable()
        return
    assert found == sorted(set(found)) and 0 <= found[0] <= found[-1] < 4096
    assert ranks.from_runs(ranks.to_runs(found)) == found
    if len(text := ranks.format_ranks(found)) <= ranks.MAX_RANGE_TEXT:
        assert ranks.parse_ranks(text, 4096) == found


def name_seeds():
    return [
        b"step=0___rank=0___dump_index=1___name=hidden___layer_id=0.pt",
        b"forward_pass_id=3___rank=1___dump_index=2___name=a%2Fb%5F___tag=%C3%A9.pt",
        b"step=1\0name=../a___b\0_x=" + b"long" * 70,
    ]


def dump_names(data, folder):
    """As a name to read, and as `key=value` fields between zero bytes, whose name must give them back."""
    text = _text(data)
    fields = dict(part.partition("=")[::2] for part in text.split("\0"))
    for written in (dump_format.parse_file_name(text), fields):
        name = dump_format.file_name(written)
        assert len(name) <= dump_format.MAX_FILE_NAME and name.isascii() and name.isprintable() and "/" not in name
        if dump_format.SHORTENED not in name:
            read = dump_format.parse_file_name(name)
            assert list(read) == list(written)
            assert all(value in (written[key], str(written[key])) for key, value in read.items() if type(value) is str)
