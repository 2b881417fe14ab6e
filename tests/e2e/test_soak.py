import subprocess
import sys

import pytest
from harness import BINARY, ROOT, TINY


@pytest.mark.slow
def test_a_short_soak():
    # The heavy requests take about 20,000 to bring memory to its level.
    subprocess.run([sys.executable, ROOT / "bench/soak.py", TINY, "--requests=40000", "--binary", BINARY], check=True)
