import subprocess
import sys

import pytest

from distobs.model.masking import secrets
from support.leaks import FORMS, ORDINARY

SECRET = "Zq7xK2mV9pLw4Rt8"


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_masked_in_text_in_a_variable_and_in_an_argument(form):
    text = form.format(SECRET)
    masked = secrets.mask_text(text)
    assert SECRET[:5] not in masked
    assert SECRET[-5:] not in masked
    assert secrets.mask_text(masked) == masked
    assert SECRET not in secrets.mask_text(f"ValueError: cannot use {text!r}") or "\n" in text
    assert SECRET not in secrets.mask_environment({"SETUP": text})["SETUP"]
    assert SECRET not in secrets.mask_command(["bash", "-c", text])[2]


@pytest.mark.parametrize("value", ["x", "swordfish", "hunter2", "my-secret", "1234567890", "p@$$w0rd!", "Pa(ss)word"])
@pytest.mark.parametrize(
    "form",
    [
        "password: {}",
        "'Authorization': '{}'",
        'wandb_key="{}"',
        "aws_secret_access_key = {}",
        "a=b;AccountKey={};c=d",
        "https://me:{}@host/x",
        "bash -c 'train --wandb_key {} --lr 1'",
    ],
)
def test_under_a_clear_name_any_value_is_masked_and_nothing_else(form, value):
    assert secrets.mask_text(form.format(value)) == form.format("***")


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text):
    assert secrets.mask_text(text) == text


def test_ordinary_flags_stay_and_an_ordinary_word_is_not_searched_for():
    command = ["train.py", "--tokenizer", "gpt2", "--pad-token-id", "0", "eos_token=</s>", "--metric_key", "accuracy"]
    assert secrets.mask_command(command) == command
    assert secrets.secret_arguments(["--data-key", "messages"]) == []


def test_a_secret_of_a_shells_command_is_known_elsewhere():
    assert secrets.secret_arguments(["bash", "-c", f"cd /src; train --wandb_key '{SECRET}' --lr 1"]) == [SECRET]


def test_no_repeated_text_makes_masking_run_away():
    """In quadratic time, each of these would take minutes of CPU, which the kernel does not grant."""
    program = """
import resource
from distobs.model.masking.secrets import mask_text
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
units = ["a", "key", "key=", "token=a(", "key='", "token ", "://a:", "://a:@", "a:", "eyJ-", "sk-", "\\\\", "curl ", " ", "key: |\\n "]
for unit in [*units, "-----BEGIN PRIVATE KEY-----", "password=None,"]:
    mask_text("token" + unit * (100_000 // len(unit)))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
