import subprocess
import sys

import pytest
from harness import BINARY, ROOT, TINY


@pytest.mark.slow
def test_a_short_soak():
    subprocess.run([sys.executable, ROOT / "bench/soak.py", TINY, "--requests=10000", "--binary", BINARY], check=True)
