"""What the benchmarks share: timing, simulated and real volumes, and Markdown tables."""
