import os
from unittest import mock

import pytest
import torch

pytest.register_assert_rewrite("support.parity")

# Without huge pages the oracles spend more time in page faults than in arithmetic on real models.
# torch reads the variable at its first allocation. Hone's programs do not inherit it.
with mock.patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="1"):
    torch.empty(1 << 20)
