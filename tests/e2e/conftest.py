from pathlib import Path

import pytest
from harness import SMOLLM2, TINY, serving
from huggingface_hub import hf_hub_download


@pytest.fixture(scope="session")
def server():
    """SmolLM2, which the server fetches itself if it is not in the cache."""
    with serving(SMOLLM2) as running:
        yield running


@pytest.fixture(scope="session")
def smollm2(server):
    return Path(hf_hub_download(SMOLLM2, "config.json", local_files_only=True)).parent


@pytest.fixture(scope="session")
def tiny():
    with serving(TINY) as running:
        yield running
