import re
import subprocess
import sys
from pathlib import Path

import hotgrad as hg

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits.py"


def test_the_example_learns_and_says_what_it_ran_on(tmp_path):
    run = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    accuracy, held_out = re.search(r"accuracy: ([\d.]+)% of (\d+)", run.stdout).groups()
    assert float(accuracy) >= 97
    assert int(held_out) == 450  # a quarter of the 1,797 images
    assert re.search(r"Steps a second: [1-9]", run.stdout)
    assert re.search(rf"Instruction set: {hg.get_config()['isa']}, threads: [1-9]", run.stdout)
    assert "60/60" in run.stderr
