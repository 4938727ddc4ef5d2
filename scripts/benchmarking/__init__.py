"""The benchmark harness behind `scripts/benchmark.py`. It uses jaxsvm's public API only."""
