"""Where a knob's value comes from: the file, the environment, compiled code and torch's JustKnobs."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import distobs
from distobs.cli import live_jobs as jobs
from distobs.cli.main import main
from distobs.model.knobs import read_file

GOOD = 'on = true\nlabel = "é"\n\n[optim]\nlr = 0.5\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_may_have_a_bom_or_crlf(tmp_path, encoding, newline):
    (path := tmp_path / "k.toml").write_bytes(GOOD.replace("\n", newline).encode(encoding))
    assert read_file(str(path)).values == {"on": True, "label": "é", "optim.lr": 0.5}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"a = 1\r\nfast = True\r\n", "line 2: 'fast' is not valid TOML"),
        (b"a = 1\nb =", "line 2: 'b' is not valid TOML"),
        (b"pytorch/compiler:x = true", "line 1: .* needs quotes"),
        (b"[a]\nlr = 1\n[b]\nlr = [\n1]\n[c]\nlr = 1", "line 4: knob b.lr must be .* not a list"),
        (b'\n"pytorch/compiler:x" = "no"', "line 2: knob pytorch/compiler:x must be true, false or"),
        (b'"a.b" = 1\na.b = 2', "line 2: knob a.b is given twice"),
        (b'\n\n"two words" = 1', "line 3: 'two words' cannot be"),
        ("a =\xa01".encode(), "line 1: .* no-break space"),
        (b"a = nan", "line 1: knob a must be a number"),
        (b'a = 1\nb = "\xe9"', "line 2: this is not UTF-8"),
        (b"a = " + b"[" * 5000, "nested too deeply|line 1"),
        (b"#" * 70000, "larger than 64 KiB"),
        (None, "cannot be read"),
    ],
    ids=range(13),
)
def test_a_bad_file_stops_start_and_run_with_the_name_and_line(tmp_path, content, reason):
    path = tmp_path / "k.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=reason) as raised:
        distobs.start(knobs=path)
    ran = CliRunner().invoke(main, ["run", "--knobs", str(path), "--", "true"])
    assert (ran.exit_code, ran.stderr) == (2, f"distobs: {raised.value}\n")


def test_a_process_that_is_not_watched_reads_the_environment_and_the_file_without_torch(tmp_path):
    (tmp_path / "k.toml").write_text("a = 1\nb = 1\nc = 1\n[optim]\nlr = 2\n")
    program = """
import sys
from distobs import knob
print(knob("a", 0), knob("b", 0), knob("c", 0), knob("optim.lr", 0.1), knob("x-y", False), knob("e", 1), knob("e", 2))
print(knob("a", 0.0), knob("a", ""), sum(knob(f"many{n}", 1) for n in range(300)), "torch" in sys.modules)
"""
    env = {"DISTOBS_KNOBS": "k.toml", "DISTOBS_KNOB_A": "5", "DISTOBS_KNOB_C": "?", "DISTOBS_KNOB_X_Y": "On"}
    env |= {"DISTOBS_KNOB_MANY299": "2"}
    ran = subprocess.run([sys.executable, "-c", program], env=os.environ | env, cwd=tmp_path, capture_output=True)
    assert ran.stdout == b"5 1 1 2.0 True 1 2\n5.0 5 301 False\n", ran.stderr
    assert b'DISTOBS_KNOB_C: knob c must be a whole number, not "?"' in ran.stderr


def test_a_bad_name_or_default_is_the_scripts_error():
    with pytest.raises(ValueError, match="cannot be a knob's name"):
        distobs.knob("two words", 1)
    with pytest.raises(TypeError, match="default of knob sizes must be"):
        distobs.knob("sizes", None)


def test_a_node_with_only_the_read_token_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(jobs, "local_jobs", lambda: [jobs.LiveJob("http://127.0.0.1:0", "read", reads_only=True)])
    ran = CliRunner().invoke(main, ["knob", "set", "a", "1"])
    assert (ran.exit_code, "Run this on rank 0's node, or set DISTOBS_TOKEN" in ran.stderr) == (2, True)


def test_justknobs_and_compiled_code(launch):
    source = """
        import distobs, torch._utils_internal as internal
        from torch._utils_internal import justknobs_check, justknobs_getval_int
        from torch._dynamo.testing import CompileCounter
        from distobs.probe import knobs

        distobs.start()
        assert (justknobs_check("my/a:off"), justknobs_check("my/a:unset"), justknobs_getval_int("my/a:int")) == (False, True, 7)
        assert justknobs_check(name="my/a:unset", default=False) is False and justknobs_check("no name") is True
        assert torch._dynamo.config.run_gc_after_compile is False

        feature = internal.justknobs_feature
        os.environ.update(YES="true", NO="0", ODD="maybe")
        assert feature("my/a:off", True, "NO") and feature("my/a:off", None, "YES") and not feature(None, None, "NO")
        assert feature("my/a:off", env_name="ODD") and feature(None, default=False) and not feature("my/a:off")
        assert feature("my/a:off", default=False) and not feature("my/a:unset", default=False)
        cached, given = (internal.JustKnobsConfig(name="my/a:off") for _ in range(2))
        assert not cached
        cached.set(True), given.set(True)
        assert not cached.get() and given

        if not (child := os.fork()):
            os._exit(justknobs_getval_int("my/a:int"))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        counter, x = CompileCounter(), torch.ones(1)

        @torch.compile(backend=counter, fullgraph=True)
        def scaled(x):
            return x * distobs.knob("loss.scale", 2.0) + distobs.knob("on", True) + justknobs_check("my/a:baked")

        assert scaled(x) == 4
        distobs.knob("unrelated", 1)
        assert scaled(x) == 4 and counter.frame_count == 1
        knobs.run({"name": "loss.scale", "text": "5"})
        assert scaled(x) == 7
        try:
            knobs.check({"name": "my/a:baked", "text": "false"})
        except ValueError as error:
            print(error)

        distobs.stop()
        assert justknobs_check("my/a:off") and not justknobs_getval_int("my/a:int")
        assert not hasattr(internal, "JustKnobsConfig")
        distobs.start()
        assert not justknobs_check("my/a:off")
    """
    env = {"MY_A_OFF": "0", "MY_A_INT": "7", "PYTORCH_COMPILER_ENABLE_RUN_GC_AFTER_COMPILE": "false"}
    job = launch(source, watched=False, **{f"DISTOBS_KNOB_{name}": value for name, value in env.items()})
    assert job.wait() == 0, job.log
    assert "my/a:baked was read into a compiled graph" in job.log
    assert not job.warnings()
