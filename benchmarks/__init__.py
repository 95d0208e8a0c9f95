"""Speed, measured against peers in the same run.

Each module directly in this folder is a benchmark, named by its file, and each `@section` in it can be run alone.
What benchmarks share is in the subpackages: `harness` times and reports, `peers` builds the C++ contenders, and
`workloads` holds the programs that every contender runs.
"""
