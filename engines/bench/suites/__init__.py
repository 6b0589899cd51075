"""The benchmarks. Each makes its entries, has the harness run them, and compares them with its targets.

A new one is a module with a `Suite`, and a line in `engines.bench.arguments.SUITES`.
"""
