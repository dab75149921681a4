"""Elementwise formulas, the loop that maps them over any layout, and optimiser steps."""
