"""One module a suite. Each has a function `suite(settings)` that returns a `benchmarks.spec.Suite`."""
