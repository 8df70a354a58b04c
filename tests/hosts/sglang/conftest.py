import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
sys.path[:0] = [str(TESTS / "hosts"), str(TESTS / "python")]
pytest.register_assert_rewrite("serving")
