"""Under `scripts/rehearse`, Python imports this as it starts, so ranks and workers rehearse too."""

import os
import sys
import warnings

if "resource_tracker" not in sys.orig_argv[-1]:
    from tests.support.rehearsal import rehearsing

    warnings.filterwarnings("ignore", "Warning only once for all operators")
    _rehearsal = rehearsing(os.environ["LTUNE_REHEARSED_GPU"], float(os.environ.get("LTUNE_REHEARSED_GIB", 0)))
    _rehearsal.__enter__()
