"""What the benchmarks share: data, models, peers, TFLite files and the means to measure."""
