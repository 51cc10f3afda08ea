"""Tells from a name, such as `wandb_key` or `pad_token`, whether its value is a secret."""

import re
from functools import lru_cache

# SUSPECT names, such as `key`, are given both to secrets and to ordinary things. The value must decide.
ORDINARY, SUSPECT, SECRET = range(3)

# Every name that is not ordinary holds one of these.
STEMS = "pass|pw|secret|token|key|cred|auth|sig|cookie|jwt|dsn|sas|pat|webhook|conn|headers|session"

_PASSWORDS = ("password", "passwords", "passwd", "passphrase", "secret", "credential", "credentials", "creds")
_HEADERS = ("authorization", "cookie", "cookies")
_ABBREVIATIONS = ("pass", "pw", "pwd", "pat", "auth", "jwt", "dsn", "sas")
_SUSPECTS = ("secrets", "sig", "signature", "webhook", "headers", "sessionid")
# A `key` that follows one of these is a secret, whatever it looks like.
_KEY_KINDS = frozenset(
    """api access secret private account shared subscription license master encryption signing ssh auth client app
    application service storage session admin deploy sas hmac tls ssl wandb hf hub huggingface openai anthropic aws s3
    gcp gcs azure comet neptune mlflow clearml kaggle github gitlab slack google gemini cohere groq mistral together
    openrouter replicate langsmith datadog sentry stripe""".split()
)
# What a language model's tokens, a dictionary's keys and a step's passes are called.
_ORDINARY_KINDS = frozenset(
    """pad padding eos bos eot eod unk sep cls mask special next prev previous last first start end stop begin per max
    min num n image audio video text input output target label prompt metric loss sort cache partition primary foreign
    public group dict state missing unexpected forward backward fwd bwd single second""".split()
)
# A name that ends so says something about a secret, or is a file's name.
_ATTRIBUTES = frozenset(
    """id ids idx index file path dir name type length len count size limit budget env var sock error exception
    failed required enabled prob rate dim py json yaml yml toml txt""".split()
)


def words_of(name: str) -> list[str]:
    """The words of `AWS_ACCESS_KEY`, `x-api-key` or `AccountKey`, in lower case and without digits at their ends."""
    words = re.findall(r"[Ss]3|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [word.lower() for word in words]


@lru_cache(maxsize=1024)
def secrecy(name: str) -> int:
    words = words_of(name)
    joined = "".join(words)
    if joined.endswith(("accesskeyid", "connectionstring")):
        return SECRET
    if not words or words[-1] in _ATTRIBUTES:
        return ORDINARY
    if any(word.endswith(_PASSWORDS) for word in words) or words[-1] in _HEADERS:
        return SECRET
    found = ORDINARY
    for place, word in enumerate(words):
        before = words[place - 1] if place else ""
        found = max(found, _of_word(word, before, is_last=place == len(words) - 1))
    return found


def _of_word(word: str, before: str, is_last: bool) -> int:
    for noun in ("token", "key"):
        if word.endswith(noun) and word != noun:  # written as one word, as `apikey` is
            before = word.removesuffix(noun)
            word = noun
    if before in _ORDINARY_KINDS:
        return ORDINARY
    if word in ("key", "keys", "token") and before in _KEY_KINDS:
        return SECRET
    if word == "token" or word in _ABBREVIATIONS:
        return SECRET if is_last else SUSPECT
    return SUSPECT if word == "key" or word in _SUSPECTS else ORDINARY


def is_password(name: str) -> bool:
    """Whether people choose the value, so that it may be a number or hold spaces."""
    return any(word.endswith(_PASSWORDS) or word in ("pw", "pwd", "pass") for word in words_of(name))


def is_header(name: str) -> bool:
    """Whether its value has several words, such as `Token abc`."""
    return name.lower().endswith(_HEADERS)
