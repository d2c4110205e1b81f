"""Benchmarks outside the main table. Each prints its metrics, and fails if a response check fails."""

from bench.scenarios.access import access
from bench.scenarios.footprint import footprint
from bench.scenarios.large import large
from bench.scenarios.live import live
from bench.scenarios.mixed import mixed
from bench.scenarios.nakama_start import nakama_start
from bench.scenarios.scale import scale
from bench.scenarios.transfer import transfer
from bench.scenarios.void import void
from bench.scenarios.wide import wide
from bench.scenarios.workers import workers

SCENARIOS = [access, footprint, large, live, mixed, nakama_start, scale, transfer, void, wide, workers]
