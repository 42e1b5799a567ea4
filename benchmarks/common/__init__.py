"""What several benchmarks use: clocks, memory gauges, the machine's description, model shapes."""
