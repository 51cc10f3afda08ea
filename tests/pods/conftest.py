import os
import shutil
from pathlib import Path

import pytest

from support.servers.pods import kube_node

# These tests need the images that run.sh builds.
collect_ignore_glob = ["app/*"] if "TEST_IMAGES" in os.environ else ["*"]


@pytest.fixture(scope="session")
def shared_node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    try:
        with kube_node(folder, sorted(Path(os.environ["TEST_IMAGES"]).glob("*.tar"))) as node:
            yield node
    finally:
        shutil.rmtree(folder / "lib", ignore_errors=True)  # the images, unpacked


@pytest.fixture(scope="session")
def monitors(shared_node):
    """The CRDs of the Prometheus operator."""
    shared_node.add_crds("monitoring.*")


@pytest.fixture
def node(shared_node):
    yield shared_node
    shared_node.clear()


@pytest.fixture
def volume(tmp_path):
    return tmp_path / "volume"
