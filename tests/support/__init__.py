"""What the tests and benchmarks share; tests/README.md is the manual.

Nothing here imports pytest.
"""
