"""`python -m fusewright`."""

import runpy

runpy.run_module("fusewright.report.cli", run_name="__main__")
