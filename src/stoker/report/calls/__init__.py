"""The sampled stacks as call trees, for the page, the summary and speedscope."""
