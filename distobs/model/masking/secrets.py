"""Masks secrets in the environment, command lines, the store and free text.

Ranks import this, so patterns are compiled at their first use. Each takes linear time: it either starts only at the
beginning of a word, or looks a bounded way ahead.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distobs.model.masking.secret_names import ORDINARY, SECRET, STEMS, is_header, is_password, secrecy, words_of

MASK = "***"
MAX_REMEMBERED = 1024
_LEAST_KNOWN_LENGTH = 8  # a shorter value would be found in ordinary words
_JUDGED_LENGTH = 256  # of a value's beginning, which decides whether it is masked

_QUOTE = r"""\\{0,7}["']"""  # escaped once more by each repr or shell around it
_IN_URL = r"""(?:(?!://)[^\s"])"""
# Secrets that are known by their own form. The first group stays.
_FORMS = (
    r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----)(?:[^-]|-(?!----))+",
    # A URL's password may hold `/` and `@`. But `host.org:80/?to=a@b` and `host:80/image@sha256:` have none.
    r"""(://(?!(?:localhost|[\w-]{1,63}\.[\w.-]{1,200}):\d{1,5}/(?:[^\s@?]{0,256}\?|@))[^/\s:\["]{0,256}:)"""
    rf"(?:{_IN_URL}{{1,512}}?(?=@[\w-]{{1,63}}\.[\w.-]{{1,200}}[:/])|{_IN_URL}{{1,512}}(?=@(?!sha256:)))",
    r"(://)[^/\s:@]{16,512}(?=@)",
    r"(\w:)[^\s:]{1,128}(?=@tcp\()",
    r"(hooks\.slack\.com/\w{1,20}/|discord(?:app)?\.com/api/webhooks/|\.webhook\.office\.com/)[\w/@-]+",
    r"(\b[Bb]earer )(?!auth|token\b)[\w.~+/=-]{8,}",
    r"(\b(?:Basic|Token) )(?![A-Za-z][a-z]{0,20}\b)[\w.~+/=-]{8,}",
    r"()(?<![\w-])(?:hf_(?=[A-Za-z0-9]{16})|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|AIza|A[KS]IA)[\w-]{16,}",
    r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"""(\bcurl\b[^\n]{0,200}? (?:-u ?|--user[ =])["']?[^\s:]{1,128}:)[^\s"']+""",
    r"""(\b(?:sshpass|(?:docker|podman|registry) login)\b[^\n]{0,200}? -p ?["']?|\bmysql\b[^\n]{0,200}? -p)[^\s"']+""",
    r"""(\bwandb login (?:--\w{1,20} ){0,3}["']?)\w{16,}""",
    r"(\blogin \S{1,128}\s{1,16}password )\S+",
    r"""((?:\bauth ?= ?|Auth)\(["'][^"'\n]{0,128}["'], ?["']|\blogin\(["'](?=[\w-]{16}))[^"'\n]+""",
)

_NAME = rf"(?<![\w.-])(?=[\w.-]*?(?i:{STEMS}))[\w.-]+"
_SEPARATOR = rf"""(?x)
    (?:{_QUOTE})? ,? \s{{1,40}} (?:{_QUOTE})? value (?:{_QUOTE})? [:=] [ ]?  # a Pod's `name:` and `value:`
  | (?:{_QUOTE}\]?)? [ \t]{{0,40}} (?:
        (?P<block> : [ ]{{0,4}} (?:[|>][-+]?)? \r?\n (?P<indent>[ ]{{1,40}}) (?![ ]|[\w.-]{{1,64}}:\s) )
      | (?P<comparison> [=!]= )
      | (?P<assignment> :[ ]?(?:str|bytes|Optional\[str\]|str[ ]\|[ ]None)[ ]?= | => | := | = | %3[Dd] )
      | (?P<colon> (?:provided)? :(?![:/]) )
    ) [ \t]{{0,40}}
  | (?P<item> {_QUOTE} , \s{{0,40}} )
  | (?P<tag> > (?=[^<\n]{{1,256}}</) )
  | (?P<space> (?:{_QUOTE})? (?:[ ]is:?)? [ \t]{{1,40}} (?:\\\n[ \t]{{0,40}})? )
"""
_OPENING_QUOTES = rf"(?:Secret\w{{0,8}}\(|[\[(])?[bfru]{{0,2}}((?:{_QUOTE}){{1,8}})"
# Punctuation ends a value only where something else follows: a password may hold any of it.
_BARE = r"""(?:[^\s"'`\\&;,)\]}]|[&;,](?![\w.-]{1,40}=)(?=[^\s"'])|["'`)\]}](?=\w)|\\(?![nr"'\\]))+"""
_REST_OF_LINE = r"""(?:[^\r\n"'`\\]|["'](?=\w)|\\(?![nr"'\\]))+"""
_CODE = (
    r"(?:await |not )?[A-Za-z_][\w.]*[(\[](?:\s|$|.*?[)\]](?!\w))"  # a call or an index
    r"|(?:self|args|cfg|config|settings|os)\.[a-z_]"
    r"|[\[({]"
)
_NO_VALUE = (
    r"(?i:none|null|nil|true|false|str|bytes|int|bool|lambda|token)|\W{0,4}"
    r"|<[\w|/ -]*>|\{[\w.]*\}?|\$\{?[A-Z_][A-Z0-9_]*\}?|\$\(.*"  # placeholders
)
_WORD = r"[A-Z]{1,14}|[A-Za-z][a-z]{1,13}(?:[A-Z][a-z]{2,13}){0,4}(?:\d{1,2}[a-z]?)?|[A-Za-z]?\d{0,6}"

_remembered: tuple[str, ...] = ()


class _Argument(NamedTuple):
    name: str  # the flag or name that it gives a value to
    prefix: str  # its text before that value
    value: str


def remember(secrets: Iterable[str]) -> None:
    """From now on, this process masks these values wherever they stand."""
    global _remembered
    usable = (secret for secret in secrets if len(secret) >= _LEAST_KNOWN_LENGTH)
    _remembered = tuple(dict.fromkeys((*_remembered, *usable)))[-MAX_REMEMBERED:]


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """Masks what looks like a secret, and the `known` ones wherever they stand. Cut a text only after this."""
    for secret in sorted((*known, *_remembered), key=len, reverse=True):  # one may be a part of another
        text = text.replace(secret, MASK)
    if len(text) < 5:
        return text
    for form in _FORMS:
        text = re.sub(form, rf"\g<1>{MASK}", text)
    return _mask_named_values(text)


def _mask_named_values(text: str) -> str:
    pieces = []
    copied_to = 0
    for name in re.finditer(_NAME, text):
        value = _secret_after(name) if name.start() >= copied_to else None
        if value:
            pieces += [text[copied_to : value.start()], MASK]
            copied_to = value.end()
    return "".join(pieces) + text[copied_to:]


def _secret_after(found: re.Match[str]) -> re.Match[str] | None:
    """The value of that name, if it has one and that is a secret."""
    text = found.string
    name = found[0][-128:]
    before = text[max(0, found.start() - 48) : found.start()]
    if before.endswith("\\") and name[0] in "nrt":  # a line break in a repr
        name = name[1:]
        before = "\n"
    if name.lower() == "key":
        kind = re.search(r"\b(?i:api|access|account|private|secret) $", before)
        name = kind[0] + name if kind else name
    if secrecy(name) == ORDINARY:
        return None
    separator = re.compile(_SEPARATOR).match(text, found.end())
    if separator is None:
        return None
    start = separator.end()
    is_flag = name.startswith("-")
    if separator["item"] and not is_flag and not before.rstrip("\\\"'").endswith(("(", "(b")):
        return None  # a list of names, and no pair such as `("password", "...")`
    if quotes := re.compile(_OPENING_QUOTES).match(text, start):
        start = quotes.end()
        pattern = _quoted(quotes[1])
    elif separator["comparison"] or separator["item"] or (is_flag and text.startswith("--", start)):
        return None
    elif before.endswith(";") and is_password(name):  # a connection string
        pattern = r"""\{[^}\n]*\}|[^;\n"']+"""
    elif re.compile(_CODE).match(text, start, start + _JUDGED_LENGTH):
        return None
    else:
        pattern = _unquoted(name, separator, before)
    beginning = re.compile(pattern).match(text, start, start + _JUDGED_LENGTH)
    if beginning is None or not _is_secret(name, beginning[0], separator, is_quoted=bool(quotes)):
        return None
    return re.compile(pattern).match(text, start) or beginning


def _quoted(opening: str) -> str:
    """The pattern of a value that follows those quotes. It does not match where they close a string."""
    if opening[:2] in ('""', "''") and opening[:3] not in ('"""', "'''"):
        return r"[\w$][^\s\"']*"  # an empty string, or a shell's two strings in a row
    character = rf"\\+.|[^\\\n{opening}]" if len(opening) == 1 else rf"(?!{re.escape(opening)})."
    return rf"(?![\s)\]}}]|, )(?:{character})+"


def _unquoted(name: str, separator: re.Match[str], before: str) -> str:
    if separator["block"]:
        return rf".+(?:\n{separator['indent']}.*)*"
    if separator["tag"]:
        return r"[^<\n]+"
    if separator["space"]:
        return _BARE
    begins_line = before.endswith(("'", '"')) or not before.rpartition("\n")[2].strip(" \t-")
    is_configuration = begins_line and separator[0].endswith(" ")  # YAML or INI, where a value may hold spaces
    return _REST_OF_LINE if is_header(name) or (is_configuration and is_password(name)) else _BARE


def _is_secret(name: str, value: str, separator: re.Match[str], is_quoted: bool) -> bool:
    if re.fullmatch(_NO_VALUE, value) or (not is_quoted and value == name and separator[0] == "="):
        return False
    if separator["space"] and not name.startswith("-"):  # most likely a sentence
        return secrecy(name) == SECRET and len(value) >= _LEAST_KNOWN_LENGTH and not _is_plain(value)
    if secrecy(name) != SECRET or (separator["colon"] and name.lower() in ("pass", "auth") and separator[0][0] == ":"):
        least_length = 16 if words_of(name) == ["key"] else 6
        return len(value) >= least_length and not _is_plain(value)
    if is_password(name):
        return not (name.lower() == "pwd" and value.startswith("/"))
    return not re.fullmatch(r"-?\d{1,6}", value)  # a token of a language model


def _is_plain(value: str) -> bool:
    """Whether it is made of words and small numbers, as `eval/loss` is, and as no generated secret is."""
    return all(re.fullmatch(_WORD, part) for part in re.split(r"[\W_]", value)[:8])


def _hides_value(name: str) -> bool:
    """Whether to mask the value of a variable, a flag or a key of the store. A mere suspicion is enough."""
    return name.startswith("distobs/") or (name != "PWD" and secrecy(name[-128:]) != ORDINARY)


def mask_value(name: str, value: str, known: Iterable[str] = ()) -> str:
    return MASK if value and _hides_value(name) else mask_text(value, known)


def mask_environment(environ: Mapping[str, str]) -> dict[str, str]:
    known = secret_values(environ)
    return {name: mask_value(name, value, known) for name, value in sorted(environ.items())}


def mask_command(arguments: Iterable[str], known: Iterable[str] = ()) -> list[str]:
    masked = []
    for name, prefix, value in _named_arguments(arguments):
        masked.append(prefix + MASK if value and _hides_value(name) else mask_text(prefix + value, known))
    return masked


def _named_arguments(arguments: Iterable[str]) -> list[_Argument]:
    named = []
    flag = ""
    for argument in arguments:
        own_name = re.match(r"[\w.+/-]+=", argument)
        if _hides_value(flag) and not argument.startswith("--"):
            named.append(_Argument(flag, "", argument))
        elif own_name:
            named.append(_Argument(own_name[0][:-1], own_name[0], argument[own_name.end() :]))
        else:
            named.append(_Argument("", "", argument))
        flag = argument if re.fullmatch(r"-[\w.-]+", argument) else ""
    return named


def secret_values(environ: Mapping[str, str]) -> list[str]:
    """Values that can be searched for in other text without hitting ordinary words."""
    return _searchable(environ.items())


def secret_arguments(arguments: list[str]) -> list[str]:
    """The values of secret flags, those inside a shell's command too, to be searched for like `secret_values`."""
    words = [word.strip("\"';") for argument in arguments for word in argument.split()]
    return _searchable((name, value) for name, _, value in _named_arguments([*arguments, "--", *words]))


def _searchable(pairs: Iterable[tuple[str, str]]) -> list[str]:
    found = []
    for name, value in pairs:
        if len(value) < _LEAST_KNOWN_LENGTH or not _hides_value(name):
            continue
        # `--data-key messages` must not hide the word from `KeyError: 'messages'`.
        if secrecy(name[-128:]) == SECRET or "://" in value or not _is_plain(value):
            found.append(value)
    return list(dict.fromkeys(found))
