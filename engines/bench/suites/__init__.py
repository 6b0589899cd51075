"""The benchmarks. Each sets contenders up, has the harness run them, and compares them with its targets."""
