import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from training import ranks_fixture

one_rank, four_ranks = ranks_fixture(1), ranks_fixture(4)
