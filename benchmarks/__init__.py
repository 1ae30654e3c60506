"""Timings and measurements. docs/performance.md gives the figures and the method."""
