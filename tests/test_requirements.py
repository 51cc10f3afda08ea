"""What installing distobs asks of an environment. `make test-oldest` shows that the floors work."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(text) for text in PROJECT["dependencies"]]


def test_nothing_has_an_upper_bound_and_neither_torch_nor_the_sdk_is_required():
    assert {clause.operator for each in REQUIRED for clause in each.specifier} == {">="}
    assert "<" not in PROJECT["requires-python"]
    assert not {"torch", "opentelemetry-sdk", "protobuf"} & {each.name for each in REQUIRED}


@pytest.mark.parametrize("version", ["2.6.0a0", "2.6.0a0+df5bbc09d1.nv24.12", "2.6.0", "2.13.0a0+git1234567", "3.1.0"])
def test_the_torch_extra_is_content_with_any_build_from_the_oldest_release_on(version):
    (torch,) = map(Requirement, PROJECT["optional-dependencies"]["torch"])
    assert torch.specifier.contains(version)
