"""Figures, the HTML report and exports of a result."""
